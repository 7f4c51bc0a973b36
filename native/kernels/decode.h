// Decodes a run of a panel's inputs to floats, as out[input][16 rows].
#pragma once

#include "kernels/math.h"
#include "kernels/unpack.h"

namespace nspeed::NS_ISA {

template <Number Type>
inline void decode_plain(const Weight& w, int panel, int start, int stop, float* out) {
  constexpr int kBytes = number_bytes(Type);
  const size_t row_bytes = static_cast<size_t>(w.columns) * kBytes;
  const int rows = lesser(kLanes, w.rows - panel * kLanes), columns = w.columns;
  const uint8_t* first = w.data + panel * kLanes * row_bytes;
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

template <CodeMap Map>
NS_INLINE F32 code_values(I32 codes, F32 bias, const float* table) {
  if constexpr (Map == CodeMap::kTable) return lookup(table, codes);
  if constexpr (Map == CodeMap::kE5M2) return halves_to_float(codes << 8);
  if constexpr (Map == CodeMap::kE4M3) {
    // As a half with the exponent's top bit clear, subnormals included, the value is 256 times too small.
    return halves_to_float((codes + (codes & splat_int(128))) << 7) * splat(256.f);
  }
  return to_float(codes) - bias;
}

template <int Bits, CodeMap Map>
inline void decode_codes(const Weight& w, int panel, int start, int stop, float* out) {
  const uint8_t* data = panel_data(w, panel);
  const int run_shift = lesser(w.group_shift, __builtin_ctz(kFloatSlab));
  PanelScales groups;
  expand_scales(w, data, start, stop, 1 << run_shift, groups);
  const bool has_offset = w.offset != Offset::kNone;
  const F32 bias = splat(static_cast<float>(w.bias));
  const uint8_t* unit = data + w.codes_at + start / kLanes * unit_bytes(Bits);
  for (int k = 0; k < stop - start; k += kLanes, unit += unit_bytes(Bits), out += kLanes * kLanes) {
    prefetch_range(unit, 1024, unit_bytes(Bits));
    const F32 scale = load(groups.scales[k >> run_shift]);
    const F32 offset = has_offset ? load(groups.offsets[k >> run_shift]) : splat(0.f);
    repeat<kUnitTiles>([&](auto tile) NS_LAMBDA {
      const I32 codes = unpack_tile<Bits, decltype(tile)::value>(unit);
      repeat<4>([&](auto input) NS_LAMBDA {
        const F32 values = code_values<Map>(tile_column<decltype(input)::value>(codes), bias, w.table);
        store(out + (4 * tile.value + input.value) * kLanes, fma(values, scale, offset));
      });
    });
  }
}

// [start, stop) is one slab, or the last part of one, and `stop` is a multiple of 16.
inline void decode_slab(const Weight& w, int panel, int start, int stop, float* out) {
  if (w.bits == 0) {
    if (w.number == Number::kF32) return decode_plain<Number::kF32>(w, panel, start, stop, out);
    if (w.number == Number::kF16) return decode_plain<Number::kF16>(w, panel, start, stop, out);
    return decode_plain<Number::kBF16>(w, panel, start, stop, out);
  }
  if (w.map == CodeMap::kTable) return decode_codes<4, CodeMap::kTable>(w, panel, start, stop, out);
  if (w.map == CodeMap::kE4M3) return decode_codes<8, CodeMap::kE4M3>(w, panel, start, stop, out);
  if (w.map == CodeMap::kE5M2) return decode_codes<8, CodeMap::kE5M2>(w, panel, start, stop, out);
  with_constant<2, 8>(w.bits, [&](auto bits) NS_LAMBDA {
    decode_codes<decltype(bits)::value, CodeMap::kLinear>(w, panel, start, stop, out);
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
