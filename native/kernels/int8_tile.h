// The inner loop of the int8 matmul. Sums stay integer within a group, then take one float step.
#pragma once

#include "kernels/headroom.h"
#include "kernels/prefetch.h"
#include "kernels/trellis.h"

namespace nspeed::NS_ISA {

// Codes as the file holds them.
template <int Bits, bool Table = false>
struct Packed {
  static constexpr int kUnitBytes = unit_bytes(Bits);
  static constexpr int kRange = Table ? 8 : Bits;  // The bits that a byte of `tile` may use.
  static constexpr bool kFromMemory = true, kIsTrellis = false;
  template <int Tile>
  static NS_INLINE I32 tile(const uint8_t* unit, const uint8_t* table) {
    if constexpr (Table) return lookup_bytes(table, unpack_tile<Bits, Tile>(unit));
    return unpack_tile<Bits, Tile>(unit);
  }
};

// Their bytes use more bits than kRange, for which the activations must have headroom.
template <int Bits>
struct Trellis : Packed<Bits> {
  static constexpr int kRange = bits_with_headroom(trellis_value_bits(Bits));
  static constexpr bool kIsTrellis = true;
  template <int Tile>
  static NS_INLINE I32 tile(const uint8_t* unit, const uint8_t* table) {
    return trellis_tile<Bits, Tile>(unit, table);
  }
};

template <int Range>
struct Unpacked : Packed<8> {
  static constexpr int kRange = Range;
  static constexpr bool kFromMemory = false;
};

// The bias to subtract from a tile's byte to get the value that it stands for.
NS_INLINE int code_bias(const Weight& w) { return w.map == CodeMap::kTable ? 128 : w.bias; }

NS_INLINE I32 splat_four(const int8_t* activations) {
  uint32_t four;
  memcpy(&four, activations, sizeof four);
  return splat_int(four);
}

// Up to 64 rows x 256 inputs of a weight.
struct Int8Block {
  const uint8_t* codes[kBlockPanels];
  const uint8_t* table;
  int panels, start, stop, bias;
  bool has_offset;
  Lookahead lookahead;
  PanelScales groups[kBlockPanels];
};

template <class Codes, int Units, int T, int P>
NS_INLINE void dot_units(Dot<Codes::kRange> (&dots)[T][P], const uint8_t* (&codes)[P], const uint8_t* table,
                         size_t ahead, const int8_t* x) {
  using Sum = Dot<Codes::kRange>;
  if constexpr (Codes::kFromMemory) {
    NS_UNROLL for (int p = 0; p < P; ++p) prefetch_range(codes[p], ahead, Units * Codes::kUnitBytes);
  }
  repeat<Units * kUnitTiles>([&](auto step) NS_LAMBDA {
    constexpr int kStep = decltype(step)::value;
    typename Sum::Operand weights[P];
    NS_UNROLL for (int p = 0; p < P; ++p) {
      const uint8_t* unit = codes[p] + kStep / kUnitTiles * Codes::kUnitBytes;
      weights[p] = Sum::operand(Codes::template tile<kStep % kUnitTiles>(unit, table));
    }
    NS_UNROLL for (int t = 0; t < T; ++t) {
      const I32 activations = splat_four(x + t * kInt8Slab + 4 * kStep);
      NS_UNROLL for (int p = 0; p < P; ++p) {
        dots[t][p].template add<kStep, kStep + 1 == Units * kUnitTiles>(weights[p], activations);
      }
    }
  });
  NS_UNROLL for (int p = 0; p < P; ++p) codes[p] += Units * Codes::kUnitBytes;
}

// The float step, for one token, one panel and one group. Every int8 kernel ends in it, so all give the same bits.
template <bool HasOffset>
NS_INLINE F32 add_group(F32 y, I32 sum, F32 token_scale, F32 token_total, F32 scale, F32 offset) {
  y = fma(to_float(sum), token_scale * scale, y);
  return HasOffset ? fma(token_total, offset, y) : y;
}

template <bool HasOffset, class Sum, int T, int P>
NS_INLINE void add_groups(const Sum (&dots)[T][P], const GroupStats* stats, const PanelScales* groups, int run,
                          float* out) {
  NS_UNROLL for (int t = 0; t < T; ++t) {
    const F32 token_scale = splat(stats[t].scale), total = splat(stats[t].total);
    NS_UNROLL for (int p = 0; p < P; ++p) {
      float* const y = out + t * kBlockRows + p * kLanes;
      const F32 scale = load(groups[p].scales[run]), offset = HasOffset ? load(groups[p].offsets[run]) : scale;
      store(y, add_group<HasOffset>(load(y), dots[t][p].sum, token_scale, total, scale, offset));
    }
  }
}

// Adds T tokens x P panels of the block's product to out[T][kBlockRows].
template <class Codes, int T, int P>
__attribute__((noinline)) void int8_tile(const Int8Block& block, int panel, const Operand& x, int token, float* out) {
  using Sum = Dot<Codes::kRange>;
  const uint8_t* codes[P];
  NS_UNROLL for (int p = 0; p < P; ++p) codes[p] = block.codes[panel + p];
  const unsigned group = x.group, stop = block.stop;
  const int centre = Sum::kBias - block.bias;
  const size_t rows = x.rows;
  const GroupStats* stats = x.stats + (block.start >> __builtin_ctz(group)) * rows + token;
  const int8_t* const values = static_cast<const int8_t*>(x.values) + token * kInt8Slab;
  out += panel * kLanes;

  for (unsigned k = block.start, run = 0; k < stop; k += group, ++run, stats += rows) {
    Sum dots[T][P];
    NS_UNROLL for (int t = 0; t < T; ++t) {
      const I32 correction = splat_int(stats[t].sum * centre);
      NS_UNROLL for (int p = 0; p < P; ++p) dots[t][p].sum = correction;
    }
    const int8_t* inputs = values + k / kInt8Slab * rows * kInt8Slab + k % kInt8Slab;
    const int8_t* const end = inputs + lesser(group, stop - k);
    const size_t ahead = block.lookahead.codes(k);
    if constexpr (Sum::kBestRun > kUnitTiles) {
      for (; end - inputs > kLanes; inputs += 2 * kLanes) dot_units<Codes, 2>(dots, codes, block.table, ahead, inputs);
      if (inputs < end) dot_units<Codes, 1>(dots, codes, block.table, ahead, inputs);
    } else {
      do {
        dot_units<Codes, 1>(dots, codes, block.table, ahead, inputs);
      } while ((inputs += kLanes) < end);
    }
    // Each branch makes `out` opaque to the compiler again. Otherwise GCC moves the loads before the loop, and then
    // spills what it loaded.
    if (block.has_offset) {
      add_groups<true>(dots, stats, block.groups + panel, run, opaque(out));
    } else {
      add_groups<false>(dots, stats, block.groups + panel, run, opaque(out));
    }
  }
}

}  // namespace nspeed::NS_ISA
