// int8 activations times integer codes. Sums stay integer within a group, then take one float step.
//
// A few tokens read the packed codes directly, at the speed of memory. Many tokens first unpack 64 rows x 256 inputs to
// bytes, which stay in the L1 cache. Both run the same tile, so they give the same bits.
#pragma once

#include "kernels/unpack.h"

namespace nspeed::NS_ISA {

constexpr int kManyTileTokens = lesser(6, kIntAccumulators);
constexpr int kFewTileTokens = lesser(8, kIntAccumulators);
constexpr int kFewTokens = 8;
constexpr int kPrefetchBytes = 1024;

// Codes as the file holds them.
template <int Bits, bool Table = false>
struct Packed {
  static constexpr int kUnitBytes = unit_bytes(Bits);
  static constexpr int kRange = Table ? 8 : Bits;  // The bits that a byte of `tile` may use.
  static constexpr bool kFromMemory = true;
  template <int Tile>
  static NS_INLINE I32 tile(const uint8_t* unit, const uint8_t* table) {
    if constexpr (Table) return lookup_bytes(table, unpack_tile<Bits, Tile>(unit));
    return unpack_tile<Bits, Tile>(unit);
  }
};

template <int Range>
struct Unpacked : Packed<8> {
  static constexpr int kRange = Range;
  static constexpr bool kFromMemory = false;
};

// 64 rows x up to 256 inputs of a weight.
struct Int8Block {
  const uint8_t* codes[kBlockPanels];
  size_t ahead[kBlockPanels];  // How far in front of `codes` to prefetch.
  const uint8_t* table;
  int start, stop, bias;
  bool has_offset;
  PanelScales panels[kBlockPanels];
};

template <class Codes, int Units, int T, int P>
NS_INLINE void dot_units(Dot<Codes::kRange> (&dots)[T][P], const uint8_t* (&codes)[P], const Int8Block& block,
                         int panel, const int8_t* x) {
  using Sum = Dot<Codes::kRange>;
  if constexpr (Codes::kFromMemory) {
    NS_UNROLL for (int p = 0; p < P; ++p) prefetch_range(codes[p], block.ahead[panel + p], Units * Codes::kUnitBytes);
  }
  repeat<Units * kUnitTiles>([&](auto step) NS_LAMBDA {
    constexpr int kStep = decltype(step)::value;
    typename Sum::Operand weights[P];
    NS_UNROLL for (int p = 0; p < P; ++p) {
      const uint8_t* unit = codes[p] + kStep / kUnitTiles * Codes::kUnitBytes;
      weights[p] = Sum::operand(Codes::template tile<kStep % kUnitTiles>(unit, block.table));
    }
    NS_UNROLL for (int t = 0; t < T; ++t) {
      uint32_t four;
      memcpy(&four, x + t * kInt8Slab + 4 * kStep, sizeof four);
      const I32 activations = splat_int(four);
      NS_UNROLL for (int p = 0; p < P; ++p) {
        dots[t][p].template add<kStep, kStep + 1 == Units * kUnitTiles>(weights[p], activations);
      }
    }
  });
  NS_UNROLL for (int p = 0; p < P; ++p) codes[p] += Units * Codes::kUnitBytes;
}

// Adds T tokens x P panels of the block's product to out[T][kBlockRows].
template <class Codes, int T, int P>
NS_INLINE void int8_tile(const Int8Block& block, int panel, const Operand& x, int token, float* out) {
  using Sum = Dot<Codes::kRange>;
  const uint8_t* codes[P];
  NS_UNROLL for (int p = 0; p < P; ++p) codes[p] = block.codes[panel + p];
  const int group = x.group;
  const size_t rows = x.rows;
  const GroupStats* stats = x.stats + (block.start >> __builtin_ctz(group)) * rows + token;

  for (unsigned k = block.start, run = 0; k < static_cast<unsigned>(block.stop); k += group, ++run, stats += rows) {
    Sum dots[T][P];
    NS_UNROLL for (int t = 0; t < T; ++t) {
      const I32 correction = splat_int(stats[t].sum) * splat_int(Sum::kBias - block.bias);
      NS_UNROLL for (int p = 0; p < P; ++p) dots[t][p].sum = correction;
    }
    const int8_t* inputs = static_cast<const int8_t*>(x.values) + (k / kInt8Slab * rows + token) * kInt8Slab;
    inputs += k % kInt8Slab;
    const int8_t* const end = inputs + lesser(group, block.stop - k);
    if constexpr (Sum::kBestRun > kUnitTiles) {
      for (; end - inputs > kLanes; inputs += 2 * kLanes) dot_units<Codes, 2>(dots, codes, block, panel, inputs);
      if (inputs < end) dot_units<Codes, 1>(dots, codes, block, panel, inputs);
    } else {
      do {
        dot_units<Codes, 1>(dots, codes, block, panel, inputs);
      } while ((inputs += kLanes) < end);
    }

    NS_UNROLL for (int t = 0; t < T; ++t) {
      const F32 scale = splat(stats[t].scale);
      NS_UNROLL for (int p = 0; p < P; ++p) {
        float* y = out + t * kBlockRows + (panel + p) * kLanes;
        store(y, fma(to_float(dots[t][p].sum), scale * load(block.panels[panel + p].scales[run]), load(y)));
      }
    }
    if (!block.has_offset) continue;
    NS_UNROLL for (int t = 0; t < T; ++t) {
      const F32 total = splat(stats[t].scale) * to_float(splat_int(stats[t].sum));
      NS_UNROLL for (int p = 0; p < P; ++p) {
        float* y = out + t * kBlockRows + (panel + p) * kLanes;
        store(y, fma(total, load(block.panels[panel + p].offsets[run]), load(y)));
      }
    }
  }
}

template <class Codes, int T>
__attribute__((noinline)) void int8_tiles(const Int8Block& block, const Operand& x, int token, float* out) {
  // Unpacking takes registers too.
  constexpr int P = tile_vectors(Codes::kFromMemory ? lesser(kIntAccumulators, 16) : kIntAccumulators, T);
  for (int panel = 0; panel < kBlockPanels; panel += P) int8_tile<Codes, T, P>(block, panel, x, token, out);
}

template <class Codes>
inline void int8_few_tokens(const Int8Block& block, const Operand& x, int first, int count, float* out) {
  for (int t = 0; t < count; t += kFewTileTokens) {
    with_constant<1, kFewTileTokens>(count - t, [&](auto tokens) NS_LAMBDA {
      int8_tiles<Codes, decltype(tokens)::value>(block, x, first + t, out + t * kBlockRows);
    });
  }
}

template <class Codes>
inline void int8_many_tokens(Int8Block& block, const Operand& x, int first, int count, float* out) {
  alignas(kCacheLine) uint8_t bytes[kBlockPanels][kSuperGroup * kLanes];
  const uint8_t* packed[kBlockPanels];
  const int units = (block.stop - block.start) / kLanes;
  for (int p = 0; p < kBlockPanels; ++p) {
    packed[p] = block.codes[p];
    block.codes[p] = bytes[p];
    for (int unit = 0; unit < units; ++unit) {
      repeat<kUnitTiles>([&](auto tile) NS_LAMBDA {
        store(bytes[p] + (unit * kUnitTiles + tile.value) * kCacheLine,
              Codes::template tile<decltype(tile)::value>(packed[p] + unit * Codes::kUnitBytes, block.table));
      });
    }
  }
  // The next block arrives in slices between the tiles, so that its latency hides behind them.
  const int block_bytes = units * Codes::kUnitBytes;
  const int slice = ceil_div(block_bytes, ceil_div(count, kManyTileTokens) * kCacheLine) * kCacheLine;
  // Where the dot product treats all ranges alike, one copy of the tiles serves them all.
  using Bytes = Unpacked<Dot<Codes::kRange>::kBestRun == 1 && Dot<8>::kBias == 0 ? 8 : Codes::kRange>;
  for (int t = 0, fetched = 0; t < count; t += kManyTileTokens, fetched += slice) {
    for (int p = 0; p < kBlockPanels && fetched < block_bytes; ++p) {
      prefetch_range(packed[p], block_bytes + fetched, slice);
    }
    with_constant<1, kManyTileTokens>(count - t, [&](auto tokens) NS_LAMBDA {
      int8_tiles<Bytes, decltype(tokens)::value>(block, x, first + t, out + t * kBlockRows);
    });
  }
}

template <class Codes>
void int8_matmul_as(const Weight& w, int row_block, const Operand& x, int first, int count, float* out) {
  const int columns = ceil_div(w.columns, kLanes) * kLanes, last_panel = ceil_div(w.rows, kLanes) - 1;
  Int8Block block;
  block.table = w.byte_table;
  block.bias = w.map == CodeMap::kTable ? 128 : w.bias;
  block.has_offset = w.offset != Offset::kNone;
  for (block.start = 0; block.start < columns; block.start = block.stop) {
    block.stop = lesser(block.start + kSuperGroup, columns);
    for (int p = 0; p < kBlockPanels; ++p) {
      // Panels past the last one repeat it; the caller ignores their results.
      const uint8_t* panel = panel_data(w, lesser(row_block * kBlockPanels + p, last_panel));
      block.codes[p] = panel + w.codes_at + block.start / kLanes * Codes::kUnitBytes;
      block.ahead[p] = kPrefetchBytes;
      expand_scales(w, panel, block.start, block.stop, x.group, block.panels[p]);
    }
    if (count <= kFewTokens) {
      int8_few_tokens<Codes>(block, x, first, count, out);
    } else {
      int8_many_tokens<Codes>(block, x, first, count, out);
    }
  }
}

inline void int8_matmul(const Weight& w, int block, const Operand& x, int first, int count, float* out) {
  if (w.map == CodeMap::kTable) return int8_matmul_as<Packed<4, true>>(w, block, x, first, count, out);
  with_constant<2, 8>(w.bits, [&](auto bits) NS_LAMBDA {
    int8_matmul_as<Packed<decltype(bits)::value>>(w, block, x, first, count, out);
  });
}

}  // namespace nspeed::NS_ISA
