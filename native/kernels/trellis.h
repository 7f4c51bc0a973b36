// Decodes trellis codes to bytes. nspeed/formats/weights/trellis.py says what they stand for.
//
// The four tiles of a unit share most of the steps here, and the compiler does those once.
#pragma once

#include "kernels/unpack.h"

namespace nspeed::NS_ISA {

// One tile of a unit, as value + bias. In those terms the mirror image is an XOR.
template <int Bits, int Tile>
NS_INLINE I32 trellis_tile(const uint8_t* unit, const uint8_t* table) {
  constexpr uint8_t kMirror = (1 << trellis_value_bits(Bits)) - 1;
  if constexpr (Bits % 2 == 0) {
    // One XOR flips the path bits of all of a byte's tiles. The other bits are stored so that only row 0 needs a mask.
    constexpr uint32_t kAll = ~0u, kPath = Bits == 4 ? 0x88888888 : 0xaaaaaaaa;
    static constexpr uint32_t kFlips[kLanes] = {kPath, kAll, kAll, kAll, kAll, kAll, kAll, kAll,
                                                kAll,  kAll, kAll, kAll, kAll, kAll, kAll, kAll};
    const uint8_t* const packed = unit + Tile * Bits / 8 * kCacheLine;
    const I32 before = load_rows_before<1>(packed);
    const I32 codes = load_int(packed) ^ (load_rows_before<2>(packed) & load_int(kFlips));
    if constexpr (Bits == 4) {
      return lookup_bytes(table, move_field<4, Tile % 2 * 4, 0>(codes)) ^
             unless_top_bit(Tile % 2 ? before : before << 4, kMirror);
    } else {
      const I32 nibbles = ((Tile % 2 ? codes >> 2 : codes) & splat_int(0x33333333)) |
                          ((Tile % 2 ? before >> 1 : before << 1) & splat_int(0x44444444));
      return lookup_bytes(table, move_field<4, Tile / 2 * 4, 0>(nibbles));
    }
  } else {
    // The path bits are a plane of their own.
    const I32 path = load_folded(unit + unit_bytes(Bits - 1)), before = rows_before<1>(path);
    const I32 flipped = path ^ rows_before<2>(path), rest = unpack_tile<Bits - 1, Tile>(unit);
    if constexpr (Bits == 3) {
      return lookup_bytes(table, rest | move_field<1, Tile, 2>(flipped) | move_field<1, Tile, 3>(before));
    } else {
      return if_top_bit(flipped << (7 - Tile), lookup_bytes(table + 16, rest), lookup_bytes(table, rest)) ^
             unless_top_bit(before << (7 - Tile), kMirror);
    }
  }
}

}  // namespace nspeed::NS_ISA
