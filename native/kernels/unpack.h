// Reads the codes and scales of a tiled weight. nspeed/formats/weights/codes.py writes them.
#pragma once

#include "kernels/support.h"

namespace nspeed::NS_ISA {

// A unit is 16 rows x 16 inputs: four tiles.
constexpr int kUnitTiles = 4;
constexpr int unit_bytes(int bits) { return 32 * bits; }

// Moves a field of each byte from bit From to bit To, and clears the rest.
template <int Width, int From, int To>
NS_INLINE I32 move_field(I32 bytes) {
  const I32 mask = splat_int(0x01010101u * (((1 << Width) - 1) << To));
  if constexpr (From > To) return (bytes >> (From - To)) & mask;
  if constexpr (From < To) return (bytes << (To - From)) & mask;
  return bytes & mask;
}

// One tile of a unit, as a byte per code. A code is split over planes of 4, 2 and 1 bits, low bits first.
template <int Bits, int Tile>
NS_INLINE I32 unpack_tile(const uint8_t* unit) {
  if constexpr (Bits == 8) return load_int(unit + 64 * Tile);
  if constexpr (Bits == 3) {
    // Two tiles are put together as nibbles, with their top bits from one lookup. That takes a fifth fewer steps.
    static constexpr uint8_t kTops[2][16] = {{0, 4, 0, 4, 64, 68, 64, 68, 0, 4, 0, 4, 64, 68, 64, 68},
                                             {0, 0, 4, 4, 0, 0, 4, 4, 64, 64, 68, 68, 64, 64, 68, 68}};
    const I32 tops = lookup_bytes(kTops[Tile % 2], move_field<4, 0, 0>(load_folded(unit + unit_bytes(2))));
    const I32 low = Tile % 2 ? load_int(unit) >> 2 : load_int(unit);
    return move_field<4, Tile / 2 * 4, 0>((low & splat_int(0x33333333)) | tops);
  }
  I32 codes = splat_int(0);
  if constexpr (Bits & 4) codes = move_field<4, Tile % 2 * 4, 0>(load_int(unit + Tile / 2 * 64));
  if constexpr (Bits & 2) codes = codes | move_field<2, Tile * 2, Bits & 4>(load_int(unit + unit_bytes(Bits & 4)));
  if constexpr (Bits & 1) codes = codes | move_field<1, Tile, Bits & 6>(load_folded(unit + unit_bytes(Bits & 6)));
  return codes;
}

NS_INLINE const uint8_t* panel_data(const Weight& weight, int panel) {
  return weight.data + panel * weight.panel_bytes;
}

// The scale and offset of each of up to 16 runs of inputs, for a panel's rows: value = scale * mapped code + offset.
struct PanelScales {
  static constexpr int kRuns = kSuperGroup / kLanes;
  alignas(kCacheLine) float scales[kRuns][kLanes];
  alignas(kCacheLine) float offsets[kRuns][kLanes];
};

// For inputs of one super-group. Their runs go to `out` from index `to` on.
inline void expand_two_levels(const Weight& w, const uint8_t* panel, int start, int stop, int run, PanelScales& out,
                              int to) {
  const int super = start / kSuperGroup, groups = kSuperGroup >> w.group_shift;
  const bool has_offset = w.offset != Offset::kNone;
  // A super-group lists its groups' scale factors, then their offset factors.
  const int listed = has_offset ? 2 * groups : groups, first = super * listed;
  alignas(kCacheLine) uint8_t tiles[2 * kUnitTiles][kCacheLine];
  with_constant<4, 8>(w.sub_bits, [&](auto bits) NS_LAMBDA {
    for (int unit = 0; unit < ceil_div(listed, kLanes); ++unit) {
      const uint8_t* packed = panel + w.sub_codes_at + (first / kLanes + unit) * unit_bytes(bits.value);
      repeat<kUnitTiles>([&](auto tile) NS_LAMBDA {
        store(tiles[unit * kUnitTiles + tile.value], unpack_tile<decltype(bits)::value, decltype(tile)::value>(packed));
      });
    }
  });
  const auto factor = [&](int index) NS_LAMBDA {
    const unsigned at = first % kLanes + index;
    return (load_int(tiles[at / 4]) >> (at % 4 * 8)) & splat_int(255);
  };
  const int step = kLanes * number_bytes(w.number);
  const F32 scale = load_numbers(w.number, panel + super * step) * splat(w.sub_step);
  const F32 bias = splat(w.factors == Factors::kHalves ? -0.5f : static_cast<float>(w.sub_bias));
  if (w.factors == Factors::kE4M3) {
    // With its exponent padded with leading zeros, an fp8 number is a float with another bias.
    for (int k = start, i = to; k < stop; k += run, ++i) {
      store(out.scales[i], scale * (as_float(factor(k % kSuperGroup >> w.group_shift) << 20) * splat(0x1p120f)));
    }
    return;
  }
  const F32 offset = has_offset ? load_numbers(w.number, panel + w.offsets_at + super * step) : splat(0.f);
  for (int k = start, i = to; k < stop; k += run, ++i) {
    const int group = k % kSuperGroup >> w.group_shift;
    store(out.scales[i], scale * (to_float(factor(group)) - bias));
    if (has_offset) store(out.offsets[i], offset * to_float(factor(groups + group)));
  }
}

// Fills `out` for inputs [start, stop), in runs of `run` inputs that each lie in one group.
__attribute__((noinline)) inline void expand_scales(const Weight& w, const uint8_t* panel, int start, int stop, int run,
                                                    PanelScales& out) {
  if (w.sub_bits) {
    for (int k = start; k < stop; k += kSuperGroup) {
      expand_two_levels(w, panel, k, lesser(k + kSuperGroup, stop), run, out, (k - start) >> __builtin_ctz(run));
    }
    return;
  }
  const Number number = w.number;
  const int step = kLanes * number_bytes(number), shift = w.group_shift;
  if (number == Number::kF16 && w.offset == Offset::kNone) {  // The usual case, with no branch in its loop.
    for (int k = start, i = 0; k < stop; k += run, ++i) store(out.scales[i], load_f16(panel + (k >> shift) * step));
    return;
  }
  for (int k = start, i = 0; k < stop; k += run, ++i) {
    const int group = k >> shift;
    const F32 scale = load_numbers(number, panel + group * step);
    store(out.scales[i], scale);
    if (w.offset == Offset::kFloat) {
      store(out.offsets[i], load_numbers(number, panel + w.offsets_at + group * step));
    } else if (w.offset == Offset::kZeroPoint) {
      const F32 zero = to_float(load_u8(panel + w.offsets_at + group * kLanes));
      store(out.offsets[i], scale * (splat(static_cast<float>(w.bias)) - zero));
    }
  }
}

}  // namespace nspeed::NS_ISA
