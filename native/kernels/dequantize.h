// Decodes a run of a panel's inputs to floats, as out[input][16 rows].
#pragma once

#include "kernels/grid.h"
#include "kernels/math.h"
#include "kernels/prefetch.h"
#include "kernels/trellis.h"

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

template <int Bits, CodeMap Map, int Tile>
NS_INLINE I32 code_tile(const uint8_t* unit, const Weight& w) {
  if constexpr (Map == CodeMap::kTrellis) {
    return trellis_tile<Bits, Tile>(unit, w.byte_table);
  } else {
    return unpack_tile<Bits, Tile>(unit);
  }
}

// What the codes of input `Index` of a tile stand for.
template <CodeMap Map, int Index>
NS_INLINE F32 code_values(I32 tile, F32 bias, const float* table) {
  if constexpr (Map == CodeMap::kTable) return lookup(table, tile >> (8 * Index));
  if constexpr (Map == CodeMap::kLinear || Map == CodeMap::kTrellis) return to_float(tile_column<Index>(tile)) - bias;
  // An fp8 number whose exponent is padded with leading zeros is a float, subnormals included, but with another bias.
  constexpr int kPadding = Map == CodeMap::kE4M3 ? 4 : 3;
  const I32 bits = shift_signed(tile << (24 - 8 * Index), kPadding) & splat_int(0x80000000 | 0x7f000000 >> kPadding);
  return as_float(bits) * splat(Map == CodeMap::kE4M3 ? 0x1p120f : 0x1p112f);
}

// Calls body(Constant<bits>, Constant<map>) for a tiled weight.
template <class Body>
NS_INLINE void with_map(const Weight& w, Body&& body) {
  if (w.map == CodeMap::kTable) return body(Constant<4>{}, Constant<static_cast<int>(CodeMap::kTable)>{});
  if (w.map == CodeMap::kE4M3) return body(Constant<8>{}, Constant<static_cast<int>(CodeMap::kE4M3)>{});
  if (w.map == CodeMap::kE5M2) return body(Constant<8>{}, Constant<static_cast<int>(CodeMap::kE5M2)>{});
  if (w.map == CodeMap::kTrellis) {
    return with_constant<2, 5>(
        w.bits, [&](auto bits) NS_LAMBDA { body(bits, Constant<static_cast<int>(CodeMap::kTrellis)>{}); });
  }
  with_constant<2, 8>(w.bits, [&](auto bits) NS_LAMBDA { body(bits, Constant<static_cast<int>(CodeMap::kLinear)>{}); });
}

template <int Bits, CodeMap Map>
inline void decode_codes(const Weight& w, int panel, int start, int stop, float* out) {
  const uint8_t* data = panel_data(w, panel);
  const int run_shift = lesser(w.group_shift, __builtin_ctz(kFloatSlab));
  const Lookahead lookahead(w, kBlockPanels, kAheadInputs / 2);
  lookahead.fetch_scales(data, start, stop);
  PanelScales groups;
  expand_scales(w, data, start, stop, 1 << run_shift, groups);
  const bool has_offset = w.offset != Offset::kNone;
  const F32 bias = splat(static_cast<float>(w.bias));
  const uint8_t* unit = data + w.codes_at + start / kLanes * unit_bytes(Bits);
  for (int k = 0; k < stop - start; k += kLanes, unit += unit_bytes(Bits), out += kLanes * kLanes) {
    prefetch_range(unit, lookahead.codes(start), unit_bytes(Bits));
    const F32 scale = load(groups.scales[k >> run_shift]);
    const F32 offset = has_offset ? load(groups.offsets[k >> run_shift]) : splat(0.f);
    repeat<kUnitTiles>([&](auto tile) NS_LAMBDA {
      const I32 codes = code_tile<Bits, Map, decltype(tile)::value>(unit, w);
      repeat<4>([&](auto input) NS_LAMBDA {
        const F32 values = code_values<Map, decltype(input)::value>(codes, bias, w.table);
        store(out + (4 * tile.value + input.value) * kLanes, fma(values, scale, offset));
      });
    });
  }
}

inline void decode_grid(const Weight& w, int panel, int start, int stop, float* out) {
  const uint8_t* data = panel_data(w, panel);
  PanelScales groups;
  expand_scales(w, data, start, stop, kLanes, groups);
  alignas(kCacheLine) uint8_t bytes[kFloatSlab * kLanes];
  unpack_grid(w, data + w.codes_at + start / kLanes * w.unit_bytes, stop - start, bytes);
  const F32 bias = splat(static_cast<float>(w.bias));
  for (int k = 0; k < stop - start; k += 4) {
    const I32 tile = load_int(bytes + k * kLanes);
    repeat<4>([&](auto input) NS_LAMBDA {
      const F32 values = code_values<CodeMap::kLinear, decltype(input)::value>(tile, bias, nullptr);
      store(out + (k + input.value) * kLanes, values * load(groups.scales[k / kLanes]));
    });
  }
}

// [start, stop) lies within one slab, and both are multiples of 16.
inline void decode_slab(const Weight& w, int panel, int start, int stop, float* out) {
  if (w.bits == 0) {
    const PlainPanel rows = plain_panel(w, panel);
    if (w.number == Number::kF32) return transpose_rows<Number::kF32>(rows, w.columns, start, stop, out);
    if (w.number == Number::kF16) return transpose_rows<Number::kF16>(rows, w.columns, start, stop, out);
    return transpose_rows<Number::kBF16>(rows, w.columns, start, stop, out);
  }
  if (w.map == CodeMap::kGrid) return decode_grid(w, panel, start, stop, out);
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
