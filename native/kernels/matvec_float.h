// One token in float arithmetic, times a tiled weight. It adds in the order of matmul_float.h, so it gives the same
// bits.
#pragma once

#include "kernels/dequantize.h"

namespace nspeed::NS_ISA {

// Each value is multiplied as it is decoded. Each panel is a chain of FMAs, and several hide their latency.
constexpr int kOneTokenPanels = tile_vectors(kFloatAccumulators, 3);

template <class Slabs, int Bits, CodeMap Map>
void one_token_panels(const Weight& w, Panels panels, const Operand& x, int token, float* out) {
  constexpr int P = kOneTokenPanels;
  const int columns = ceil_div(w.columns, kLanes) * kLanes;
  const int run_shift = lesser(w.group_shift, __builtin_ctz(kSuperGroup));
  const int stored_bytes = Bits == 4 ? unit_bytes(Bits) : w.unit_bytes;
  const Lookahead lookahead(w, panels.count, kAheadInputs / 2);
  const bool has_offset = w.offset != Offset::kNone;
  const F32 bias = splat(static_cast<float>(w.bias));
  for (int start = 0; start < columns; start += kSuperGroup) {
    const int stop = lesser(start + kSuperGroup, columns);
    for (int first = 0; first < panels.count; first += P) {
      PanelScales groups[P];
      alignas(kCacheLine) uint8_t room[P][kSuperGroup * kLanes];
      const uint8_t *units[P], *tiles[P];
      F32 sums[P];
      NS_UNROLL for (int p = 0; p < P; ++p) {
        const uint8_t* const data = panel_data(w, panels.first + lesser(first + p, panels.count - 1));
        lookahead.fetch_scales(data, start, stop);
        expand_scales(w, data, start, stop, 1 << run_shift, groups[p]);
        units[p] = data + w.codes_at + start / kLanes * stored_bytes;
        tiles[p] = codes_of_width<Bits>(w, units[p], stop - start, room[p]);
      }
      NS_UNROLL for (int p = 0; p < P; ++p) sums[p] = load(out + (first + p) * kLanes);
      for (int k = start; k < stop; k += kLanes) {
        const size_t slab_row = static_cast<size_t>(k / Slabs::kInputs) * x.rows + token;
        const float* const inputs = static_cast<const float*>(x.values) + slab_row * kFloatSlab +
                                    k % Slabs::kInputs * kFloatSlab / Slabs::kInputs;
        F32 scales[P], offsets[P];
        NS_UNROLL for (int p = 0; p < P; ++p) {
          prefetch_range(units[p], lookahead.codes(k), stored_bytes);
          scales[p] = load(groups[p].scales[(k - start) >> run_shift]);
          offsets[p] = has_offset ? load(groups[p].offsets[(k - start) >> run_shift]) : splat(0.f);
        }
        repeat<kUnitTiles>([&](auto tile) NS_LAMBDA {
          I32 codes[P];
          NS_UNROLL for (int p = 0; p < P; ++p) codes[p] =
              unpack_tile<Bits, decltype(tile)::value>(tiles[p] + (k - start) * (unit_bytes(Bits) / kLanes));
          repeat<2>([&](auto pair) NS_LAMBDA {
            constexpr int kFirst = 2 * decltype(pair)::value;
            NS_UNROLL for (int p = 0; p < P; ++p) {
              const F32 even = fma(code_values<Map, kFirst, true>(codes[p], bias, w.table), scales[p], offsets[p]);
              const F32 odd = fma(code_values<Map, kFirst + 1, true>(codes[p], bias, w.table), scales[p], offsets[p]);
              sums[p] = Slabs::add_pair(even, odd, inputs, 2 * tile.value + pair.value, sums[p]);
            }
          });
        });
        NS_UNROLL for (int p = 0; p < P; ++p) units[p] += stored_bytes;
      }
      NS_UNROLL for (int p = 0; p < P; ++p) store(out + (first + p) * kLanes, sums[p]);
    }
  }
}

template <class Slabs>
inline void one_token_matmul(const Weight& w, Panels panels, const Operand& x, int token, float* out) {
  clear_sums(out, 1);
  with_map(w, [&](auto bits, auto map) NS_LAMBDA {
    one_token_panels<Slabs, decltype(bits)::value, static_cast<CodeMap>(decltype(map)::value)>(w, panels, x, token,
                                                                                               out);
  });
}

}  // namespace nspeed::NS_ISA
