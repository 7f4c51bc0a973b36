// Decodes a run of a panel's inputs to floats, as out[input][16 rows].
#pragma once

#include "kernels/codes.h"
#include "kernels/math.h"
#include "kernels/prefetch.h"

namespace nspeed::NS_ISA {

struct PlainPanel {
  const uint8_t* data;
  size_t row_bytes;
  int rows;
};

NS_INLINE PlainPanel plain_panel(const Weight& w, int panel) {
  const size_t row_bytes = static_cast<size_t>(w.columns) * number_bytes(w.number);
  return {w.data + panel * kLanes * row_bytes, row_bytes, lesser(kLanes, w.rows - panel * kLanes)};
}

// Numbers past `columns` read as zero.
template <Number Type>
inline void transpose_rows(PlainPanel panel, int columns, int start, int stop, float* out) {
  constexpr int kBytes = number_bytes(Type);
  const auto [first, row_bytes, rows] = panel;
  for (int k = start; k < stop; k += kLanes, out += kLanes * kLanes) {
    // A panel's rows are contiguous, so the next panel can be fetched in order while this one is read across.
    prefetch_range(first, kLanes * (row_bytes + k * kBytes), kLanes * kLanes * kBytes);
    F32 block[kLanes];
    if (rows == kLanes && k + kLanes <= columns) {
      NS_UNROLL for (int row = 0; row < kLanes; ++row) {
        block[row] = load_numbers(Type, first + row * row_bytes + k * kBytes);
      }
    } else {
      for (int row = 0; row < kLanes; ++row) {
        store(out + row * kLanes,
              row < rows ? load_some(Type, first + row * row_bytes + k * kBytes, columns - k) : splat(0.f));
      }
      NS_UNROLL for (int row = 0; row < kLanes; ++row) block[row] = load(out + row * kLanes);
    }
    transpose(block);
    NS_UNROLL for (int i = 0; i < kLanes; ++i) store(out + i * kLanes, block[i]);
  }
}

// Some of a panel's inputs as codes of `Bits`: `codes` itself, or else `room`, with a byte for each.
template <int Bits>
NS_INLINE const uint8_t* codes_of_width(const Weight& w, const uint8_t* codes, int inputs, uint8_t* room) {
  if (Bits == 4 || w.bits == 8) return codes;
  unpack_bytes(w, codes, inputs, room);
  return room;
}

// What the codes of input `Index` of a tile stand for. `ByFma` trades a shift and a subtraction for an exact FMA, which
// is faster unless the values are stored.
template <CodeMap Map, int Index, bool ByFma = false>
NS_INLINE F32 code_values(I32 tile, F32 bias, const float* table) {
  if constexpr (Map == CodeMap::kTable) return lookup(table, tile >> (8 * Index));
  if constexpr (Map == CodeMap::kLinear) {
    if constexpr (Index == 3) return to_float(tile >> 24) - bias;
    if constexpr (Index == 0 || !ByFma) return to_float((tile >> 8 * Index) & splat_int(255)) - bias;
    return fma(to_float(tile & splat_int(255u << 8 * Index)), splat(1.f / (1 << 8 * Index)), splat(0.f) - bias);
  }
  // An fp8 number whose exponent is padded with leading zeros is a float, subnormals included, but with another bias.
  constexpr int kPadding = Map == CodeMap::kE4M3 ? 4 : 3;
  const I32 bits = shift_signed(tile << (24 - 8 * Index), kPadding) & splat_int(0x80000000 | 0x7f000000 >> kPadding);
  return as_float(bits) * splat(Map == CodeMap::kE4M3 ? 0x1p120f : 0x1p112f);
}

// Calls body(Constant<bits>, Constant<map>) for a tiled weight. The rarer codes are read as linear ones of 8 bits.
template <class Body>
NS_INLINE void with_map(const Weight& w, Body&& body) {
  if (w.map == CodeMap::kTable) return body(Constant<4>{}, Constant<static_cast<int>(CodeMap::kTable)>{});
  if (w.map == CodeMap::kE4M3) return body(Constant<8>{}, Constant<static_cast<int>(CodeMap::kE4M3)>{});
  if (w.map == CodeMap::kE5M2) return body(Constant<8>{}, Constant<static_cast<int>(CodeMap::kE5M2)>{});
  constexpr Constant<static_cast<int>(CodeMap::kLinear)> kLinear;
  w.map == CodeMap::kLinear&& w.bits == 4 ? body(Constant<4>{}, kLinear) : body(Constant<8>{}, kLinear);
}

template <int Bits, CodeMap Map>
inline void decode_codes(const Weight& w, int panel, int start, int stop, float* out) {
  const uint8_t* data = panel_data(w, panel);
  const int run_shift = lesser(w.group_shift, __builtin_ctz(kFloatSlab));
  const int stored_bytes = Bits == 4 ? unit_bytes(Bits) : w.unit_bytes;
  const Lookahead lookahead(w, kBlockPanels, kAheadInputs / 2);
  lookahead.fetch_scales(data, start, stop);
  PanelScales groups;
  expand_scales(w, data, start, stop, 1 << run_shift, groups);
  const bool has_offset = w.offset != Offset::kNone;
  const F32 bias = splat(static_cast<float>(w.bias));
  const uint8_t* unit = data + w.codes_at + start / kLanes * stored_bytes;
  alignas(kCacheLine) uint8_t room[kFloatSlab * kLanes];
  const uint8_t* const tiles = codes_of_width<Bits>(w, unit, stop - start, room);
  for (int k = 0; k < stop - start; k += kLanes, unit += stored_bytes, out += kLanes * kLanes) {
    prefetch_range(unit, lookahead.codes(start), stored_bytes);
    const F32 scale = load(groups.scales[k >> run_shift]);
    const F32 offset = has_offset ? load(groups.offsets[k >> run_shift]) : splat(0.f);
    repeat<kUnitTiles>([&](auto tile) NS_LAMBDA {
      const I32 codes = unpack_tile<Bits, decltype(tile)::value>(tiles + k * (unit_bytes(Bits) / kLanes));
      repeat<4>([&](auto input) NS_LAMBDA {
        const F32 values = code_values<Map, decltype(input)::value>(codes, bias, w.table);
        store(out + (4 * tile.value + input.value) * kLanes, fma(values, scale, offset));
      });
    });
  }
}

// [start, stop) lies within one slab, and both are multiples of 16.
__attribute__((noinline)) inline void decode_slab(const Weight& w, int panel, int start, int stop, float* out) {
  if (w.bits == 0) {
    const PlainPanel rows = plain_panel(w, panel);
    if (w.number == Number::kF32) return transpose_rows<Number::kF32>(rows, w.columns, start, stop, out);
    if (w.number == Number::kF16) return transpose_rows<Number::kF16>(rows, w.columns, start, stop, out);
    return transpose_rows<Number::kBF16>(rows, w.columns, start, stop, out);
  }
  with_map(w, [&](auto bits, auto map) NS_LAMBDA {
    decode_codes<decltype(bits)::value, static_cast<CodeMap>(decltype(map)::value)>(w, panel, start, stop, out);
  });
}

inline void weight_row(const Weight& w, int row, float* out) {
  if (w.bits == 0) {
    const int bytes = number_bytes(w.number);
    const uint8_t* data = w.data + static_cast<size_t>(row) * w.columns * bytes;
    for (int k = 0; k < w.columns; k += kLanes) {
      store_some(out + k, load_some(w.number, data + k * bytes, w.columns - k), w.columns - k);
    }
    return;
  }
  alignas(kCacheLine) float slab[kFloatSlab * kLanes];
  for (int start = 0; start < w.columns; start += kFloatSlab) {
    const int count = lesser(kFloatSlab, w.columns - start);
    decode_slab(w, row / kLanes, start, start + ceil_div(count, kLanes) * kLanes, slab);
    for (int k = 0; k < count; ++k) out[start + k] = slab[k * kLanes + row % kLanes];
  }
}

}  // namespace nspeed::NS_ISA
