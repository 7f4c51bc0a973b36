// bf16 activations times weights that are rounded to bf16, by the instruction that adds two products to each float.
//
// A lane holds the numbers of two neighbouring inputs, so a slab covers twice the inputs of a float slab in the same
// bytes. Every output is one chain over the inputs in order, so the shape of a tile cannot change its bits.
#pragma once

#include "kernels/matmul_float.h"

namespace nspeed::NS_ISA {

struct PairedSlabs {
  static constexpr int kInputs = 2 * kFloatSlab;

  static NS_INLINE F32 multiply_add(F32 weights, F32 inputs, F32 sum) { return dot_bf16(weights, inputs, sum); }

  static NS_INLINE F32 add_pair(F32 first, F32 second, const float* x, int pair, F32 sum) {
    return dot_bf16(pair_bf16(first, second), splat(x[pair]), sum);
  }

  static void decode(const Weight& w, int panel, int start, int stop, float* out) {
    int k = start;
    if (w.bits == 0 && w.number == Number::kBF16) {
      // Pairs of plain bf16 weights move as floats do, and whole units of them need no arithmetic.
      k += (lesser(stop, w.columns) - start) / (2 * kLanes) * (2 * kLanes);
      const PlainPanel rows = plain_panel(w, panel);
      transpose_rows<Number::kF32>(rows, k / 2, start / 2, k / 2, out);
    }
    alignas(kCacheLine) float values[kSlabFloats];
    for (int count; k < stop; k += count) {
      count = lesser(kFloatSlab - k % kFloatSlab, stop - k);
      decode_slab(w, panel, k, k + count, values);
      for (int i = 0; i < count; i += 2) {
        store(out + (k - start + i) / 2 * kLanes,
              pair_bf16(load(values + i * kLanes), load(values + (i + 1) * kLanes)));
      }
    }
  }
};

inline void prepare_bf16(const float* x, int width, const Operand& operand, int row, float*) {
  constexpr int kInputs = PairedSlabs::kInputs;
  for (int i = 0; i < width; i += kLanes) {
    const size_t slab_row = static_cast<size_t>(i / kInputs) * operand.rows + row;
    store_bf16(static_cast<uint16_t*>(operand.values) + slab_row * kInputs + i % kInputs, load_some(x + i, width - i));
  }
}

inline void bf16_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if (count == 1 && w.bits != 0) return one_token_matmul<PairedSlabs>(w, panels, x, first, out);
  slab_matmul<PairedSlabs>(w, panels, x, first, count, out);
}

}  // namespace nspeed::NS_ISA
