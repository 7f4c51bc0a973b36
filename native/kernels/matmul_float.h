// Float activations times weights of any format, decoded one slab at a time.
//
// Every output is one chain of FMAs over the inputs in order, so the shape of a tile cannot change its bits.
#pragma once

#include "kernels/dequantize.h"
#include "kernels/matvec_float.h"

namespace nspeed::NS_ISA {

constexpr int kFloatTileTokens = lesser(6, kFloatAccumulators);
constexpr int kSlabFloats = kFloatSlab * kLanes;

// Slabs with one input in each lane.
struct FloatSlabs {
  static constexpr int kInputs = kFloatSlab;

  static NS_INLINE F32 multiply_add(F32 weights, F32 inputs, F32 sum) { return fma(weights, inputs, sum); }

  // Adds the products of two neighbouring inputs: number `pair` of those at x.
  static NS_INLINE F32 add_pair(F32 first, F32 second, const float* x, int pair, F32 sum) {
    return fma(second, splat(x[2 * pair + 1]), fma(first, splat(x[2 * pair]), sum));
  }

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

inline void float_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if constexpr (kOneTokenPanels > 1) {
    if (count == 1 && w.bits != 0 && w.compute == Compute::kF32)
      return one_token_matmul<FloatSlabs>(w, panels, x, first, out);
  }
  slab_matmul<FloatSlabs>(w, panels, x, first, count, out);
}

}  // namespace nspeed::NS_ISA
