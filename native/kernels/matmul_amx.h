// The many-token int8 matmul on AMX. A tile of unpacked codes is a row of an AMX tile, so 16 of them multiply 64 inputs
// of 16 tokens at once. Integer sums are exact and the float step is shared, so the bits equal the vector kernel's.
#pragma once

#include "kernels/int8_blocks.h"

namespace nspeed::NS_ISA {

constexpr int kAmxTokens = 16;
constexpr int kAmxInputs = 64;
// Tiles 0 to 3 hold the sums of the four panels.
constexpr int kTokensTile = 4, kCodesTile = 5;

// Below 8 tokens, unpacking and the tiles' setup cost more than they save.
constexpr int kLeastAmxTokens = 8;
inline decltype(Arithmetic::matmul) few_token_matmul;

inline TileConfig tile_config(int depth) {
  TileConfig config = {};
  config.palette = 1;
  for (int tile = 0; tile < kCodesTile + 2; ++tile) {
    config.rows[tile] = static_cast<uint8_t>(tile < kCodesTile ? kAmxTokens : depth / 4);
    config.row_bytes[tile] = static_cast<uint16_t>(tile == kTokensTile ? depth : kCacheLine);
  }
  return config;
}

// Adds one group of inputs, from k on, of up to 16 tokens to out[tokens][kBlockRows].
inline void amx_group(const Int8Block& block, const ByteCodes& codes, const Operand& x, int k, int token, int tokens,
                      float* out) {
  const int depth = lesser(x.group, kAmxInputs), run = (k - block.start) / x.group;
  const int8_t* inputs =
      static_cast<const int8_t*>(x.values) + (static_cast<size_t>(k / kInt8Slab) * x.rows + token) * kInt8Slab;
  alignas(kCacheLine) int8_t padded[kAmxTokens * kInt8Slab];
  if (tokens < kAmxTokens) {  // A tile would read past the operand.
    memset(padded, 0, sizeof padded);
    inputs = static_cast<const int8_t*>(memcpy(padded, inputs, tokens * kInt8Slab));
  }
  repeat<kBlockPanels>([&](auto p) NS_LAMBDA { tile_zero<decltype(p)::value>(); });
  for (int at = k; at < lesser(k + x.group, block.stop); at += depth) {
    tile_load<kTokensTile>(inputs + at % kInt8Slab, kInt8Slab);
    repeat<kBlockPanels>([&](auto p) NS_LAMBDA {
      constexpr int kPanel = decltype(p)::value, kCodes = kCodesTile + kPanel % 2;
      if (kPanel >= block.panels) return;
      tile_load<kCodes>(codes.panels[kPanel] + (at - block.start) * kLanes, kCacheLine);
      tile_dot<kPanel, kTokensTile, kCodes>();
    });
  }
  alignas(kCacheLine) int32_t sums[kAmxTokens][kBlockRows];
  repeat<kBlockPanels>([&](auto p)
                           NS_LAMBDA { tile_store<decltype(p)::value>(sums[0] + p.value * kLanes, sizeof sums[0]); });

  const GroupStats* stats = x.stats + static_cast<size_t>(k / x.group) * x.rows + token;
  for (int t = 0; t < tokens; ++t, out += kBlockRows) {
    const I32 correction = splat_int(-stats[t].sum * block.bias);
    const F32 token_scale = splat(stats[t].scale), total = splat(stats[t].total);
    for (int p = 0; p < block.panels; ++p) {
      const I32 sum = load_int(sums[t] + p * kLanes) + correction;
      const F32 y = load(out + p * kLanes), scale = load(block.groups[p].scales[run]);
      store(out + p * kLanes,
            block.has_offset ? add_group<true>(y, sum, token_scale, total, scale, load(block.groups[p].offsets[run]))
                             : add_group<false>(y, sum, token_scale, total, scale, scale));
    }
  }
}

inline void amx_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if (count < kLeastAmxTokens) return few_token_matmul(w, panels, x, first, count, out);
  clear_sums(out, count);
  tiles_configure(tile_config(lesser(x.group, kAmxInputs)));
  for_each_block(w, panels, x.group, [&](const Int8Block& block, ByteCodes& codes) {
    const int inputs = block.stop - block.start;
    for (int p = 0; p < block.panels; ++p) {
      // A tile may reach past the last input. Zero codes cancel whatever the activations hold there.
      memset(codes.panels[p] + inputs * kLanes, 0, (kSuperGroup - inputs) * kLanes);
      prefetch_range(block.codes[p], block.lookahead.after(block.start, block.stop),
                     kSuperGroup / kLanes * w.unit_bytes);
    }
    for (int t = 0; t < count; t += kAmxTokens) {
      for (int k = block.start; k < block.stop; k += x.group) {
        amx_group(block, codes, x, k, first + t, lesser(kAmxTokens, count - t), out + t * kBlockRows);
      }
    }
  });
  tiles_release();
}

}  // namespace nspeed::NS_ISA
