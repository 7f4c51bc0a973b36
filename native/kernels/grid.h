// Decodes the indices of a grid to bytes. nspeed/formats/weights/grids.py writes them.
//
// A point of a grid is a word with the 4-bit codes of 8 inputs, or of 4 in its bytes' low halves. So the points of a
// panel's rows are two tiles, as a table's codes are stored.
#pragma once

#include "kernels/unpack.h"

namespace nspeed::NS_ISA {

constexpr int kGridPoints = kGridInputs / 8;

template <int IndexBits, bool Signed>
struct GridCodes {
  static constexpr int kBytes = grid_bytes(IndexBits, Signed), kUnitBytes = kBytes * kLanes / kGridInputs;
  static constexpr int kIndexBits = IndexBits, kRange = grid_value_bits(IndexBits, Signed);
  static constexpr bool kHasPoints = IndexBits > 0, kIsSigned = Signed;

  // Calls body(Constant<tile>, its values + bias) for the tiles of kGridInputs inputs, in order.
  template <class Body>
  static NS_INLINE void for_each_tile(const uint8_t* codes, const uint32_t* points, const uint8_t* table, Body&& body) {
    alignas(kCacheLine) uint16_t wide[kGridPoints * kLanes];
    if constexpr (IndexBits == 12) {
      const I32 low = load_int(codes), high = load_folded(codes + kCacheLine);
      const I32 bytes = splat_int(0x00ff00ff), nibbles = splat_int(0x0f000f00);
      store(wide, (low & bytes) | ((high << 8) & nibbles));
      store(wide + 2 * kLanes, ((low >> 8) & bytes) | (high & nibbles));
    }
    const uint16_t* const indices = IndexBits == 12 ? opaque(wide) : nullptr;
    repeat<kGridPoints>([&](auto point) NS_LAMBDA {
      constexpr int kPoint = decltype(point)::value;
      I32 word = splat_int(0);
      if constexpr (IndexBits == 8) word = gather(points, codes + kPoint * kLanes);
      if constexpr (IndexBits == 12) word = gather(points, indices + kPoint * kLanes);
      if constexpr (IndexBits == 16) {
        word = gather(points, codes + 2 * kPoint * kLanes) | gather(points, codes + (2 * kPoint + 1) * kLanes) << 4;
      }
      if constexpr (Signed) {
        word = word | ((load_int(codes + kBytes - kCacheLine) << (3 - kPoint)) & splat_int(0x88888888));
      }
      body(Constant<2 * kPoint>{}, lookup_bytes(table, move_field<4, 0, 0>(word)));
      body(Constant<2 * kPoint + 1>{}, lookup_bytes(table, move_field<4, 4, 0>(word)));
    });
  }
};

// Calls body(GridCodes<...>{}) for the weight's grid.
template <class Body>
NS_INLINE void with_grid(const Weight& w, Body&& body) {
  if (!w.grid.is_signed) return body(GridCodes<12, false>{});
  if (w.grid.index_bits == 0) return body(GridCodes<0, true>{});
  if (w.grid.index_bits == 8) return body(GridCodes<8, true>{});
  if (w.grid.index_bits == 12) return body(GridCodes<12, true>{});
  body(GridCodes<16, true>{});
}

// Writes the tiles of `inputs` inputs, with value + bias in each byte. It is shared by all but the few-token kernel.
__attribute__((noinline)) inline void unpack_grid(const Weight& w, const uint8_t* codes, int inputs, uint8_t* out) {
  with_grid(w, [&](auto grid) NS_LAMBDA {
    const uint32_t* const points = w.grid.points;
    for (int k = 0; k < inputs; k += kGridInputs, codes += grid.kBytes, out += kGridInputs * kLanes) {
      grid.for_each_tile(codes, points, w.byte_table,
                         [&](auto tile, I32 bytes) NS_LAMBDA { store(out + tile.value * kCacheLine, bytes); });
    }
  });
}

}  // namespace nspeed::NS_ISA
