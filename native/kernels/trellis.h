// Decodes trellis codes to bytes. nspeed/formats/weights/trellis.py says what they stand for.
//
// The four tiles of a unit share most of the steps here, and the compiler does those once.
#pragma once

#include "kernels/unpack.h"

namespace nspeed::NS_ISA {

// 64 bytes of 2-bit or 4-bit codes, with their path bits flipped. One XOR does that for all of a byte's tiles. The
// other bits are stored so that only row 0 needs a mask.
template <int Bits>
NS_INLINE I32 flipped_codes(const uint8_t* packed) {
  constexpr uint32_t kAll = ~0u, kPath = Bits == 4 ? 0x88888888 : 0xaaaaaaaa;
  static constexpr uint32_t kFlips[kLanes] = {kPath, kAll, kAll, kAll, kAll, kAll, kAll, kAll,
                                              kAll,  kAll, kAll, kAll, kAll, kAll, kAll, kAll};
  return load_int(packed) ^ (load_rows_before<2>(packed) & load_int(kFlips));
}

// One tile of a unit, as value + bias. In those terms the mirror image is an XOR.
template <int Bits, int Tile>
NS_INLINE I32 trellis_tile(const uint8_t* unit, const uint8_t* table) {
  constexpr uint8_t kMirror = (1 << trellis_value_bits(Bits)) - 1;
  if constexpr (Bits % 2 == 0) {
    const uint8_t* const packed = unit + Tile * Bits / 8 * kCacheLine;
    const I32 before = load_rows_before<1>(packed), codes = flipped_codes<Bits>(packed);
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

#ifdef NS_HAND_SCHEDULES
// Calls body(Constant<step>, Constant<tile>, its bytes) for the tiles of `Lines` x 64 bytes of 4-bit codes.
//
// This is trellis_tile as a software pipeline. In the compiler's order each step waits for the one before, and those
// that wait fill the CPU's scheduler.
template <int Lines, class Body>
NS_INLINE void pipeline_trellis(const uint8_t* packed, const uint8_t* table, Body&& body) {
  constexpr uint8_t kMirror = (1 << trellis_value_bits(4)) - 1;
  const I32 nibble = splat_int(0x0f0f0f0f);
  I32 codes = flipped_codes<4>(packed), low = codes;
  repeat<Lines>([&](auto line) NS_LAMBDA {
    constexpr int kLine = decltype(line)::value;
    const I32 before = load_rows_before<1>(packed + kLine * kCacheLine);
    const I32 low_codes = in_turn(codes & nibble), shifted = in_turn(codes >> 4);
    const I32 low_values = in_turn(lookup_bytes(table, low_codes));
    const I32 high_values = in_turn(lookup_bytes(table, in_turn(shifted & nibble)));
    if constexpr (kLine > 0) body(Constant<2 * kLine - 1>{}, Constant<2 * kLine - 2>{}, low);
    const I32 high = in_turn(high_values ^ in_turn(unless_top_bit(before, kMirror)));
    low = in_turn(low_values ^ in_turn(unless_top_bit(in_turn(before << 4), kMirror)));
    if constexpr (kLine + 1 < Lines) codes = in_turn(flipped_codes<4>(packed + (kLine + 1) * kCacheLine));
    body(Constant<2 * kLine>{}, Constant<2 * kLine + 1>{}, high);
  });
  body(Constant<2 * Lines - 1>{}, Constant<2 * Lines - 2>{}, low);
}
#endif

}  // namespace nspeed::NS_ISA
