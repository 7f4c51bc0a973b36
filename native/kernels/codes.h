// The kinds of integer codes, as types that give a tile of bytes.
#pragma once

#include "kernels/grid.h"
#include "kernels/headroom.h"
#include "kernels/trellis.h"

namespace nspeed::NS_ISA {

// Codes as the file holds them.
template <int Bits, bool Table = false>
struct Packed {
  static constexpr int kUnitBytes = unit_bytes(Bits);
  static constexpr int kRange = Table ? 8 : Bits;  // The bits that a byte of `tile` may use.
  static constexpr bool kFromMemory = true, kIsPipelined = false;
  static constexpr bool kIsQuick = Bits >= 4 && !Table;  // To multiply by one token, against the time to read them.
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
  static constexpr bool kIsQuick = false;
#ifdef NS_HAND_SCHEDULES
  static constexpr bool kIsPipelined = Bits == 4;
  template <int Units, class Body>
  static NS_INLINE void pipeline(const uint8_t* units, const uint8_t* table, Body&& body) {
    pipeline_trellis<2 * Units>(units, table, body);
  }
#endif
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

// Calls body(Packed<...>{}) for the weight's codes.
template <class Body>
NS_INLINE void with_codes(const Weight& w, Body&& body) {
  if (w.map == CodeMap::kTable) return body(Packed<4, true>{});
  if (w.map == CodeMap::kTrellis) {
    return with_constant<2, 5>(w.bits, [&](auto bits) NS_LAMBDA { body(Trellis<decltype(bits)::value>{}); });
  }
  with_constant<2, 8>(w.bits, [&](auto bits) NS_LAMBDA { body(Packed<decltype(bits)::value>{}); });
}

// Writes the tiles of `inputs` inputs of a panel, with value + code_bias(w) in each byte.
__attribute__((noinline)) inline void unpack_bytes(const Weight& w, const uint8_t* __restrict codes, int inputs,
                                                   uint8_t* __restrict out) {
  if (w.map == CodeMap::kGrid) return unpack_grid(w, codes, inputs, out);
  alignas(kLanes) uint8_t table[sizeof w.byte_table];  // A copy, which the stores cannot alias.
  memcpy(table, w.byte_table, sizeof table);
  with_codes(w, [&](auto packed) NS_LAMBDA {
    using Codes = decltype(packed);
    for (int k = 0; k < inputs; k += kLanes, codes += Codes::kUnitBytes, out += kLanes * kLanes) {
      I32 tiles[kUnitTiles];
      repeat<kUnitTiles>(
          [&](auto tile) NS_LAMBDA { tiles[tile.value] = Codes::template tile<decltype(tile)::value>(codes, table); });
      NS_UNROLL for (int tile = 0; tile < kUnitTiles; ++tile) store(out + tile * kCacheLine, tiles[tile]);
    }
  });
}

}  // namespace nspeed::NS_ISA
