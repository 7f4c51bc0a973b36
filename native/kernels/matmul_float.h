// Float activations times weights of any format, decoded one slab at a time.
//
// Every output is one chain of FMAs over the inputs in order, so the shape of a tile cannot change its bits.
#pragma once

#include "kernels/decode.h"

namespace nspeed::NS_ISA {

constexpr int kFloatTileTokens = lesser(6, kFloatAccumulators);
constexpr int kSlabFloats = kFloatSlab * kLanes;

// Adds x[T][kFloatSlab] times weights[P][inputs][16 rows] to out[T][kBlockRows].
template <int T, int P>
NS_INLINE void float_tile(const float* weights, const float* x, int inputs, float* out) {
  F32 sums[T][P];
  NS_UNROLL for (int t = 0; t < T; ++t) {
    NS_UNROLL for (int p = 0; p < P; ++p) sums[t][p] = load(out + t * kBlockRows + p * kLanes);
  }
  for (int k = 0; k < inputs; ++k) {
    F32 column[P];
    NS_UNROLL for (int p = 0; p < P; ++p) column[p] = load(weights + p * kSlabFloats + k * kLanes);
    NS_UNROLL for (int t = 0; t < T; ++t) {
      const F32 input = splat(x[t * kFloatSlab + k]);
      NS_UNROLL for (int p = 0; p < P; ++p) sums[t][p] = fma(column[p], input, sums[t][p]);
    }
  }
  NS_UNROLL for (int t = 0; t < T; ++t) {
    NS_UNROLL for (int p = 0; p < P; ++p) store(out + t * kBlockRows + p * kLanes, sums[t][p]);
  }
}

// Computes `Panels` panels together.
template <int Panels>
inline void float_panels(const Weight& w, int panel, const Operand& x, int first, int count, float* out) {
  alignas(kCacheLine) float weights[Panels * kSlabFloats];
  const int columns = ceil_div(w.columns, kLanes) * kLanes, last_panel = ceil_div(w.rows, kLanes) - 1;
  for (int start = 0; start < columns; start += kFloatSlab) {
    const int inputs = lesser(kFloatSlab, columns - start);
    for (int p = 0; p < Panels; ++p) {
      float* slab = weights + p * kSlabFloats;
      decode_slab(w, lesser(panel + p, last_panel), start, start + inputs, slab);
      if (w.compute == Compute::kF32) continue;
      for (int k = 0; k < inputs; ++k) store(slab + k * kLanes, round_to(w.compute, load(slab + k * kLanes)));
    }
    const float* rows = static_cast<const float*>(x.values) + static_cast<size_t>(start) * x.rows + first * kFloatSlab;
    for (int t = 0; t < count; t += kFloatTileTokens) {
      with_constant<1, kFloatTileTokens>(count - t, [&](auto tokens) NS_LAMBDA {
        constexpr int T = decltype(tokens)::value, P = lesser(Panels, tile_vectors(kFloatAccumulators, T));
        for (int p = 0; p < Panels; p += P) {
          float_tile<T, P>(weights + p * kSlabFloats, rows + t * kFloatSlab, inputs, out + t * kBlockRows + p * kLanes);
        }
      });
    }
  }
}

inline void float_matmul(const Weight& w, int block, const Operand& x, int first, int count, float* out) {
  const int panel = block * kBlockPanels;
  if (w.bits != 0 || count > kFloatTileTokens) return float_panels<kBlockPanels>(w, panel, x, first, count, out);
  // For a few tokens memory sets the pace, and it serves 16 rows at once better than 64.
  for (int p = 0; p < kBlockPanels && (panel + p) * kLanes < w.rows; ++p) {
    float_panels<1>(w, panel + p, x, first, count, out + p * kLanes);
  }
}

}  // namespace nspeed::NS_ISA
