// int8 activations times integer codes.
//
// A few tokens read the packed codes directly, at the speed of memory. Many tokens first unpack 64 rows x 256 inputs to
// bytes, which stay in the L1 cache. Integer sums are exact and the float step is shared, so all give the same bits.
#pragma once

#include "kernels/int8_grid.h"
#include "kernels/int8_paired.h"
#include "kernels/int8_stream.h"

namespace nspeed::NS_ISA {

constexpr int kManyTileTokens = lesser(6, kIntAccumulators);
constexpr int kFewTileTokens = lesser(8, kIntAccumulators);
// Up to this many, unpacking the codes again for each tile costs less than a pass through the cache.
constexpr int kFewTokens = 4 * kFewTileTokens;

template <class Codes, int T>
NS_INLINE void int8_tiles(const Int8Block& block, const Operand& x, int token, float* out) {
  // Unpacking takes registers too.
  constexpr int P = tile_vectors(Codes::kFromMemory ? lesser(kIntAccumulators, 16) : kIntAccumulators, T);
  int panel = 0;
  for (; panel + P <= block.panels; panel += P) int8_tile<Codes, T, P>(block, panel, x, token, out);
  for (; panel < block.panels; ++panel) int8_tile<Codes, T, 1>(block, panel, x, token, out);
}

template <class Codes>
inline void int8_few_tokens(const Int8Block& block, const Operand& x, int first, int count, float* out) {
  for (int t = 0; t < count; t += kFewTileTokens) {
    with_constant<1, kFewTileTokens>(count - t, [&](auto tokens) NS_LAMBDA {
      int8_tiles<Codes, decltype(tokens)::value>(block, x, first + t, out + t * kBlockRows);
    });
  }
}

// A block's codes as bytes.
struct ByteCodes {
  alignas(kCacheLine) uint8_t panels[kBlockPanels][kSuperGroup * kLanes];
};

template <class Codes>
inline void unpack_block(const Int8Block& block, ByteCodes& bytes) {
  for (int p = 0; p < block.panels; ++p) {
    for (int unit = 0; unit < (block.stop - block.start) / kLanes; ++unit) {
      repeat<kUnitTiles>([&](auto tile) NS_LAMBDA {
        store(bytes.panels[p] + (unit * kUnitTiles + tile.value) * kCacheLine,
              Codes::template tile<decltype(tile)::value>(block.codes[p] + unit * Codes::kUnitBytes, block.table));
      });
    }
  }
}

inline void unpack_grid_block(const Weight& w, const Int8Block& block, ByteCodes& bytes) {
  for (int p = 0; p < block.panels; ++p) unpack_grid(w, block.codes[p], block.stop - block.start, bytes.panels[p]);
}

// `bytes` are the block's codes, which use `Range` bits there and take `UnitBytes` in the weight.
template <int Range, int UnitBytes>
inline void int8_from_bytes(Int8Block& block, const ByteCodes& bytes, const Operand& x, int first, int count,
                            float* out) {
  const uint8_t* packed[kBlockPanels];
  for (int p = 0; p < block.panels; ++p) {
    packed[p] = block.codes[p];
    block.codes[p] = bytes.panels[p];
  }
  // The next inputs' codes arrive in slices between the tiles, so that their latency hides behind them.
  constexpr int kNextBytes = kSuperGroup / kLanes * UnitBytes;
  const size_t next = block.lookahead.after(block.start, block.stop);
  const int slice = ceil_div(kNextBytes, ceil_div(count, kManyTileTokens) * kCacheLine) * kCacheLine;
  using Bytes = Unpacked<dot_range(Range)>;
  for (int t = 0, fetched = 0; t < count; t += kManyTileTokens, fetched += slice) {
    for (int p = 0; p < block.panels && fetched < kNextBytes; ++p) prefetch_range(packed[p], next + fetched, slice);
    with_constant<1, kManyTileTokens>(count - t, [&](auto tokens) NS_LAMBDA {
      int8_tiles<Bytes, decltype(tokens)::value>(block, x, first + t, out + t * kBlockRows);
    });
  }
}

template <class Codes, int Range = Codes::kRange>
inline void int8_many_tokens(Int8Block& block, const Operand& x, int first, int count, float* out) {
  ByteCodes bytes;
  unpack_block<Codes>(block, bytes);
  int8_from_bytes<Range, Codes::kUnitBytes>(block, bytes, x, first, count, out);
}

// Calls body(block) for each super-group of the panels' inputs, in order.
template <class Body>
NS_INLINE void for_each_block(const Weight& w, Panels panels, int group, Body&& body) {
  const int columns = ceil_div(w.columns, kLanes) * kLanes;
  Int8Block block;
  block.panels = panels.count;
  block.table = w.byte_table;
  block.bias = code_bias(w);
  block.has_offset = w.offset != Offset::kNone;
  block.lookahead = Lookahead(w, panels.count, kAheadInputs);
  for (block.start = 0; block.start < columns; block.start = block.stop) {
    block.stop = lesser(block.start + kSuperGroup, columns);
    for (int p = 0; p < panels.count; ++p) {
      const uint8_t* panel = panel_data(w, panels.first + p);
      block.codes[p] = panel + w.codes_at + block.start / kLanes * w.unit_bytes;
      block.lookahead.fetch_scales(panel, block.start, block.stop);
      expand_scales(w, panel, block.start, block.stop, group, block.groups[p]);
    }
    body(block);
  }
}

template <class Codes>
void int8_matmul_as(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if (count <= kStreamTokens) {
    return with_constant<1, kStreamTokens>(
        count, [&](auto tokens) NS_LAMBDA { int8_stream<Codes, decltype(tokens)::value>(w, panels, x, first, out); });
  }
  clear_sums(out, count);
  for_each_block(w, panels, x.group, [&](Int8Block& block) NS_LAMBDA {
    if (count <= kFewTokens) return int8_few_tokens<Codes>(block, x, first, count, out);
#ifdef NS_PAIRED_DOT
    if constexpr (Codes::kRange == 8) return int8_paired_tokens<Codes>(block, x, first, count, out);
#endif
    if constexpr (Codes::kRange == 7) {
      if (x.headroom) return int8_many_tokens<Codes, bits_with_headroom(7)>(block, x, first, count, out);
    }
    int8_many_tokens<Codes>(block, x, first, count, out);
  });
}

// Calls body(Packed<...>{}) for the weight's codes.
template <class Body>
NS_INLINE void with_codes(const Weight& w, Body&& body) {
  if (w.map == CodeMap::kTable) return body(Packed<4, true>{});
  if (w.map == CodeMap::kTrellis) {
    return with_constant<2, 5>(w.bits, [&](auto bits) NS_LAMBDA { body(Trellis<decltype(bits)::value>{}); });
  }
  with_constant<2, 8>(w.bits, [&](auto bits) NS_LAMBDA { body(Packed<decltype(bits)::value>{}); });
}

// For the activation modes that leave no headroom. It is slow for a few tokens, and needs no kernels of its own.
inline void trellis_without_headroom(const Weight& w, Panels panels, const Operand& x, int first, int count,
                                     float* out) {
  clear_sums(out, count);
  for_each_block(w, panels, x.group, [&](Int8Block& block) NS_LAMBDA {
    with_constant<2, 5>(w.bits, [&](auto bits) NS_LAMBDA {
      constexpr int kBits = decltype(bits)::value;
      int8_many_tokens<Trellis<kBits>, trellis_value_bits(kBits)>(block, x, first, count, out);
    });
  });
}

// Looking up the points costs more than a pass through the cache, so it is done once for all tokens.
inline void grid_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if (count <= kStreamTokens) return grid_few_tokens(w, panels, x, first, count, out);
  clear_sums(out, count);
  for_each_block(w, panels, x.group, [&](Int8Block& block) NS_LAMBDA {
    ByteCodes bytes;
    unpack_grid_block(w, block, bytes);
    with_grid(w, [&](auto codes) NS_LAMBDA {
      int8_from_bytes<decltype(codes)::kRange, decltype(codes)::kUnitBytes>(block, bytes, x, first, count, out);
    });
  });
}

inline void int8_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if (w.map == CodeMap::kGrid) return grid_matmul(w, panels, x, first, count, out);
  if (w.map == CodeMap::kTrellis && !x.headroom) return trellis_without_headroom(w, panels, x, first, count, out);
  with_codes(w, [&](auto codes) NS_LAMBDA { int8_matmul_as<decltype(codes)>(w, panels, x, first, count, out); });
}

}  // namespace nspeed::NS_ISA
