// Float activations times weights of any format, decoded one slab at a time.
//
// Every output is one chain of FMAs over the inputs in order, so the shape of a tile cannot change its bits.
#pragma once

#include "kernels/decode.h"

namespace nspeed::NS_ISA {

constexpr int kFloatTileTokens = lesser(6, kFloatAccumulators);
constexpr int kSlabFloats = kFloatSlab * kLanes;

// Slabs with one input in each lane.
struct FloatSlabs {
  static constexpr int kInputs = kFloatSlab;

  static NS_INLINE F32 multiply_add(F32 weights, F32 inputs, F32 sum) { return fma(weights, inputs, sum); }

  static void decode(const Weight& w, int panel, int start, int stop, float* out) {
    decode_slab(w, panel, start, stop, out);
    if (w.compute == Compute::kF32) return;
    for (int k = 0; k < stop - start; ++k) store(out + k * kLanes, round_to(w.compute, load(out + k * kLanes)));
  }
};

// Adds x[T][kFloatSlab] times weights[P][depth][16 rows] to out[T][kBlockRows].
template <class Slabs, int T, int P>
__attribute__((noinline)) void float_tile(const float* weights, const float* x, int depth, float* out) {
  F32 sums[T][P];
  NS_UNROLL for (int t = 0; t < T; ++t) {
    NS_UNROLL for (int p = 0; p < P; ++p) sums[t][p] = load(out + t * kBlockRows + p * kLanes);
  }
  for (int k = 0; k < depth; ++k) {
    prefetch(x, (T * kFloatSlab + k * T) * sizeof(float));  // The next tile's tokens, which may have left the L2 cache.
    F32 column[P];
    NS_UNROLL for (int p = 0; p < P; ++p) column[p] = load(weights + p * kSlabFloats + k * kLanes);
    NS_UNROLL for (int t = 0; t < T; ++t) {
      const F32 input = splat(x[t * kFloatSlab + k]);
      NS_UNROLL for (int p = 0; p < P; ++p) sums[t][p] = Slabs::multiply_add(column[p], input, sums[t][p]);
    }
  }
  NS_UNROLL for (int t = 0; t < T; ++t) {
    NS_UNROLL for (int p = 0; p < P; ++p) store(out + t * kBlockRows + p * kLanes, sums[t][p]);
  }
}

// Computes `Count` panels together.
template <class Slabs, int Count>
inline void float_panels(const Weight& w, int panel, const Operand& x, int first, int count, float* out) {
  alignas(kCacheLine) float weights[Count * kSlabFloats];
  const int columns = ceil_div(w.columns, kLanes) * kLanes;
  const float* rows = static_cast<const float*>(x.values) + first * kFloatSlab;
  for (int start = 0; start < columns; start += Slabs::kInputs, rows += static_cast<size_t>(x.rows) * kFloatSlab) {
    const int stop = lesser(start + Slabs::kInputs, columns), depth = (stop - start) * kFloatSlab / Slabs::kInputs;
    for (int p = 0; p < Count; ++p) Slabs::decode(w, panel + p, start, stop, weights + p * kSlabFloats);
    for (int t = 0; t < count; t += kFloatTileTokens) {
      with_constant<1, kFloatTileTokens>(count - t, [&](auto tokens) NS_LAMBDA {
        constexpr int T = decltype(tokens)::value, P = lesser(Count, tile_vectors(kFloatAccumulators, T));
        for (int p = 0; p < Count; p += P) {
          float_tile<Slabs, T, P>(weights + p * kSlabFloats, rows + t * kFloatSlab, depth,
                                  out + t * kBlockRows + p * kLanes);
        }
      });
    }
  }
}

template <class Slabs>
inline void slab_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  clear_sums(out, count);
  // For a few tokens memory sets the pace, and it serves 16 plain rows at once better than 64.
  if (panels.count == kBlockPanels && (w.bits != 0 || count > kFloatTileTokens)) {
    return float_panels<Slabs, kBlockPanels>(w, panels.first, x, first, count, out);
  }
  for (int p = 0; p < panels.count; ++p) float_panels<Slabs, 1>(w, panels.first + p, x, first, count, out + p * kLanes);
}

// One token multiplies each value as it is decoded. Each panel is a chain of FMAs, and several hide their latency.
constexpr int kOneTokenPanels = tile_vectors(kFloatAccumulators, 3);

template <int Bits, CodeMap Map>
void one_token_panels(const Weight& w, Panels panels, const Operand& x, int token, float* out) {
  constexpr int P = kOneTokenPanels;
  const int columns = ceil_div(w.columns, kLanes) * kLanes;
  const int run_shift = lesser(w.group_shift, __builtin_ctz(kSuperGroup));
  const Lookahead lookahead(w, panels.count, kAheadInputs / 2);
  const bool has_offset = w.offset != Offset::kNone;
  const F32 bias = splat(static_cast<float>(w.bias));
  for (int start = 0; start < columns; start += kSuperGroup) {
    const int stop = lesser(start + kSuperGroup, columns);
    for (int first = 0; first < panels.count; first += P) {
      PanelScales groups[P];
      const uint8_t* units[P];
      F32 sums[P];
      NS_UNROLL for (int p = 0; p < P; ++p) {
        const uint8_t* const data = panel_data(w, panels.first + lesser(first + p, panels.count - 1));
        lookahead.fetch_scales(data, start, stop);
        expand_scales(w, data, start, stop, 1 << run_shift, groups[p]);
        units[p] = data + w.codes_at + start / kLanes * unit_bytes(Bits);
      }
      NS_UNROLL for (int p = 0; p < P; ++p) sums[p] = load(out + (first + p) * kLanes);
      for (int k = start; k < stop; k += kLanes) {
        const float* const inputs = static_cast<const float*>(x.values) +
                                    (static_cast<size_t>(k / kFloatSlab) * x.rows + token) * kFloatSlab +
                                    k % kFloatSlab;
        F32 scales[P], offsets[P];
        NS_UNROLL for (int p = 0; p < P; ++p) {
          prefetch_range(units[p], lookahead.codes(k), unit_bytes(Bits));
          scales[p] = load(groups[p].scales[(k - start) >> run_shift]);
          offsets[p] = has_offset ? load(groups[p].offsets[(k - start) >> run_shift]) : splat(0.f);
        }
        repeat<kUnitTiles>([&](auto tile) NS_LAMBDA {
          I32 codes[P];
          NS_UNROLL for (int p = 0; p < P; ++p) codes[p] = unpack_tile<Bits, decltype(tile)::value>(units[p]);
          repeat<4>([&](auto input) NS_LAMBDA {
            const F32 value = splat(inputs[4 * tile.value + input.value]);
            NS_UNROLL for (int p = 0; p < P; ++p) {
              const F32 mapped = code_values<Map, decltype(input)::value>(codes[p], bias, w.table);
              sums[p] = fma(fma(mapped, scales[p], offsets[p]), value, sums[p]);
            }
          });
        });
        NS_UNROLL for (int p = 0; p < P; ++p) units[p] += unit_bytes(Bits);
      }
      NS_UNROLL for (int p = 0; p < P; ++p) store(out + (first + p) * kLanes, sums[p]);
    }
  }
}

inline void float_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if (kOneTokenPanels == 1 || count > 1 || w.bits == 0 || w.compute != Compute::kF32) {
    return slab_matmul<FloatSlabs>(w, panels, x, first, count, out);
  }
  if constexpr (kOneTokenPanels > 1) {
    clear_sums(out, 1);
    with_map(w, [&](auto bits, auto map) NS_LAMBDA {
      one_token_panels<decltype(bits)::value, static_cast<CodeMap>(decltype(map)::value)>(w, panels, x, first, out);
    });
  }
}

}  // namespace nspeed::NS_ISA
