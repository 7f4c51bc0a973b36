// int8 activations times integer codes.
//
// A few tokens read the packed codes directly, at the speed of memory. Many tokens first unpack 64 rows x 256 inputs to
// bytes, which stay in the L1 cache. Integer sums are exact and the float step is shared, so all give the same bits.
#pragma once

#include "kernels/int8_blocks.h"
#include "kernels/int8_grid.h"
#include "kernels/int8_paired.h"
#include "kernels/int8_stream.h"

namespace nspeed::NS_ISA {

constexpr int kManyTileTokens = lesser(6, kIntAccumulators);
// Up to this many stream the codes. The scalar layer gains nothing by that, and compiles far sooner without.
constexpr int kFewTokens = kIntAccumulators < 4 ? 0 : 4 * kStreamTokens;

// How many bits the bytes of a weight's codes count as, in a product with x.
NS_INLINE int byte_range(const Weight& w, const Operand& x) {
  if (w.map == CodeMap::kTable) return 8;
  if (w.map == CodeMap::kGrid) return grid_value_bits(w.grid.index_bits, w.grid.is_signed);
  if (x.headroom) return bits_with_headroom(x.headroom);
  return w.map == CodeMap::kTrellis ? trellis_value_bits(w.bits) : w.bits;
}

// The tile for `tokens` of a weight's bytes: the widest one, or else one of a single panel.
__attribute__((noinline)) inline Int8Tile byte_tile(const Weight& w, const Operand& x, int tokens, bool is_wide) {
  constexpr int P = tile_vectors(kIntAccumulators, kManyTileTokens);
  Int8Tile tile;
  with_constant<4, 8>(byte_range(w, x), [&](auto bits) NS_LAMBDA {
    using Bytes = Unpacked<dot_range(decltype(bits)::value)>;
    with_constant<1, kManyTileTokens>(tokens, [&](auto count) NS_LAMBDA {
      constexpr int T = decltype(count)::value;
      tile = is_wide ? Int8Tile{int8_tile<Bytes, T, P>, P} : Int8Tile{int8_tile<Bytes, T, 1>, 1};
    });
    if constexpr (!kHasFusedDot) {
      if (tokens == kManyTileTokens && has_whole_slabs(w, x)) tile = {int8_tile<Bytes, kManyTileTokens, 1, true>, 1};
    }
  });
  return tile;
}

template <class Codes>
void int8_few_tokens(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if constexpr (!Codes::kIsQuick && Codes::kRange < 8) {
    if (count <= 2 && has_whole_slabs(w, x) && w.number == Number::kF16) {
      return (count == 1 ? stream_slabs<Codes, 1> : stream_slabs<Codes, 2>)(w, panels, x, first, out);
    }
  }
  StreamTiles tiles = {stream_tile<Codes>(count), {}, {}};
  if (count > kStreamTokens) {
    const int rest = count % kStreamTokens;
    tiles.whole = kKeepsBytes ? byte_tile(w, x, kStreamTokens, false) : tiles.first;
    tiles.rest = kKeepsBytes ? byte_tile(w, x, rest, false) : stream_tile<Codes>(rest);
  }
  int8_stream(w, panels, x, first, count, out, tiles);
}

inline void int8_many_tokens(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  const bool is_wide = panels.count == kBlockPanels;
  const Int8Tile whole = byte_tile(w, x, kManyTileTokens, is_wide);
  const Int8Tile rest = byte_tile(w, x, count % kManyTileTokens, is_wide);
  clear_sums(out, count);
  for_each_block(w, panels, x.group, [&](Int8Block& block, const ByteCodes& bytes) NS_LAMBDA {
#ifdef NS_PAIRED_DOT
    if (byte_range(w, x) == 8) return int8_paired_tokens(w, block, bytes, x, first, count, out);
#endif
    NextCodes next(w, block, ceil_div(count, kManyTileTokens));
    for (int p = 0; p < block.panels; ++p) block.codes[p] = bytes.panels[p];
    for (int t = 0; t < count; t += kManyTileTokens) {
      next.fetch_slice();
      const Int8Tile& tile = t + kManyTileTokens <= count ? whole : rest;
      for (int p = 0; p < block.panels; p += tile.panels) tile.add(block, p, x, first + t, out + t * kBlockRows);
    }
  });
}

inline void int8_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if constexpr (kFewTokens > 0) {
    // Looking up a grid's points costs more than a pass through the cache, so it is done once for all tokens.
    if (w.map == CodeMap::kGrid) {
      if (count <= kGridTokens && grid_few_tokens(w, panels, x, first, count, out)) return;
    } else if (count <= kFewTokens && (w.map != CodeMap::kTrellis || x.headroom)) {
      // Some activation modes leave a trellis no headroom. They are rare, and get no kernels of their own.
      return with_codes(
          w, [&](auto codes) NS_LAMBDA { int8_few_tokens<decltype(codes)>(w, panels, x, first, count, out); });
    }
  }
  int8_many_tokens(w, panels, x, first, count, out);
}

}  // namespace nspeed::NS_ISA
