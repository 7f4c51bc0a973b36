// Winograd's inner product, for many tokens times 8-bit codes on a CPU with no int8 dot product. It gives the same
// integer sums as int8_tile.
#pragma once

#include "kernels/int8_blocks.h"

#ifdef NS_PAIRED_DOT
namespace nspeed::NS_ISA {

constexpr int kTileInputs = kLanes / kUnitTiles, kBlockTiles = kSuperGroup / kTileInputs;
// Their words and one panel's take 16 kB, half of an L1 cache.
constexpr int kPairedTokens = 4 * kIntAccumulators;

struct PairedPanel {
  alignas(kCacheLine) PairedDot::Words tiles[kBlockTiles];
  I32 own_products[kSuperGroup / kLanes];  // Summed over each group.

  void fill(const uint8_t* bytes, int width, int group) {
    for (int start = 0, run = 0; start < width; start += group, ++run) {
      I32 own = splat_int(0);
      for (int tile = start / kTileInputs; tile < lesser(start + group, width) / kTileInputs; ++tile) {
        const auto words = PairedDot::of_unsigned(load_int(bytes + tile * kCacheLine));
        tiles[tile] = words;
        own = own + words.own_products();
      }
      own_products[run] = own;
    }
  }
};

struct PairedToken {
  alignas(kCacheLine) int32_t even[kBlockTiles], odd[kBlockTiles];
  int32_t starts[kSuperGroup / kLanes];  // Of each group's sum: they take off the own products and the codes' bias.

  NS_INLINE void fill(const Int8Block& block, const Operand& x, int token) {
    const int width = block.stop - block.start;
    const size_t rows = x.rows;
    alignas(kCacheLine) int32_t own[kBlockTiles];
    for (int k = 0; k < width; k += kCacheLine) {
      const int8_t* const from = static_cast<const int8_t*>(x.values) +
                                 ((block.start + k) / kInt8Slab * rows + token) * kInt8Slab + k % kInt8Slab;
      prefetch(from, kPairedTokens * kInt8Slab);
      const auto words = PairedDot::of_signed(load_int(from));
      store(even + k / kTileInputs, words.even);
      store(odd + k / kTileInputs, words.odd);
      store(own + k / kTileInputs, words.own_products());
    }
    const GroupStats* stats = x.stats + (block.start >> __builtin_ctz(x.group)) * rows + token;
    for (int k = 0, run = 0; k < width; k += x.group, ++run, stats += rows) {
      starts[run] =
          -stats->sum * block.bias - PairedDot::total(own + k / kTileInputs, lesser(x.group, width - k) / kTileInputs);
    }
  }
};

template <bool HasOffset, int T>
NS_INLINE void add_groups(const PairedDot (&dots)[T], const GroupStats* stats, const PanelScales& groups, int run,
                          float* out) {
  const F32 scale = load(groups.scales[run]), offset = load(groups.offsets[run]);
  NS_UNROLL for (int t = 0; t < T; ++t) {
    float* const y = out + t * kBlockRows;
    store(y, add_group<HasOffset>(load(y), dots[t].sum, splat(stats[t].scale), splat(stats[t].total), scale, offset));
  }
}

// Adds T tokens x one panel to out[T][kBlockRows].
template <int T>
__attribute__((noinline)) void paired_tile(const Int8Block& block, int p, const PairedPanel& panel,
                                           const PairedToken* tokens, const Operand& x, int token, float* out) {
  const int tiles = (block.stop - block.start) / kTileInputs, group = x.group / kTileInputs;
  const GroupStats* stats = x.stats + static_cast<size_t>(block.start >> __builtin_ctz(x.group)) * x.rows + token;
  for (int tile = 0, run = 0; tile < tiles; tile += group, ++run, stats += x.rows) {
    PairedDot dots[T];
    NS_UNROLL for (int t = 0; t < T; ++t) dots[t].sum = splat_int(tokens[t].starts[run]) - panel.own_products[run];
    for (ptrdiff_t at = tile, end = lesser(tile + group, tiles); at < end; at += kUnitTiles) {
      NS_UNROLL for (int i = 0; i < kUnitTiles; ++i) {
        PairedDot::Words codes = panel.tiles[at + i];
        PairedDot::hold(codes);
        NS_UNROLL for (int t = 0; t < T; ++t) dots[t].add(codes, &tokens[t].even[at + i], &tokens[t].odd[at + i]);
      }
    }
    if (block.has_offset) {
      add_groups<true>(dots, stats, block.groups[p], run, opaque(out + p * kLanes));
    } else {
      add_groups<false>(dots, stats, block.groups[p], run, opaque(out + p * kLanes));
    }
  }
}

inline void int8_paired_tokens(const Weight& w, const Int8Block& block, const ByteCodes& bytes, const Operand& x,
                               int first, int count, float* out) {
  PairedPanel panels[kBlockPanels];
  PairedToken tokens[kPairedTokens];
  for (int p = 0; p < block.panels; ++p) panels[p].fill(bytes.panels[p], block.stop - block.start, x.group);
  NextCodes next(w, block, ceil_div(count, kIntAccumulators) * block.panels);
  for (int at = 0; at < count; at += kPairedTokens) {
    const int some = lesser(kPairedTokens, count - at);
    for (int t = 0; t < some; ++t) tokens[t].fill(block, x, first + at + t);
    for (int p = 0; p < block.panels; ++p) {
      for (int t = 0; t < some; t += kIntAccumulators) {
        next.fetch_slice();
        with_constant<1, kIntAccumulators>(some - t, [&](auto tile) NS_LAMBDA {
          paired_tile<decltype(tile)::value>(block, p, panels[p], tokens + t, x, first + at + t,
                                             out + (at + t) * kBlockRows);
        });
      }
    }
  }
}

}  // namespace nspeed::NS_ISA
#endif
