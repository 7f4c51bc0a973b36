// A weight's input transform: a permutation, a scale per input, and a fast Walsh-Hadamard transform of each block.
#pragma once

#include "kernels/support.h"

namespace nspeed::NS_ISA {

constexpr int kHeldVectors = 4;  // They leave half of AVX2's registers for the signs and the swapped lanes.

// Each pair of lanes `Distance` apart becomes its sum and difference. The product is exact, with or without an FMA.
template <int Distance>
NS_INLINE F32 mix_lanes(F32 a) {
  const auto sign = [](int lane) NS_LAMBDA { return lane & Distance ? -1.f : 1.f; };
  float signs[kLanes];
  NS_UNROLL for (int lane = 0; lane < kLanes; ++lane) signs[lane] = sign(lane);
  return fma(a, load(signs), swap_lanes<Distance>(a));
}

NS_INLINE void mix(F32& a, F32& b) {
  const F32 difference = a - b;
  a = a + b;
  b = difference;
}

// The stages that lie within runs of `Vectors` vectors.
template <int Vectors>
NS_INLINE void mix_runs(const float* x, const float* scales, F32 factor, int width, float* out) {
  for (int start = 0; start < width; start += Vectors * kLanes) {
    F32 run[Vectors];
    NS_UNROLL for (int v = 0; v < Vectors; ++v) {
      F32 a = load(x + start + v * kLanes) * factor;
      if (scales) a = a * load(scales + start + v * kLanes);
      run[v] = mix_lanes<8>(mix_lanes<4>(mix_lanes<2>(mix_lanes<1>(a))));
    }
    NS_UNROLL for (int distance = 1; distance < Vectors; distance *= 2) {
      NS_UNROLL for (int v = 0; v < Vectors; ++v) {
        if (!(v & distance)) mix(run[v], run[v + distance]);
      }
    }
    NS_UNROLL for (int v = 0; v < Vectors; ++v) store(out + start + v * kLanes, run[v]);
  }
}

inline void hadamard(const float* x, const float* scales, int size, int width, float* out) {
  with_constant<0, 2>(__builtin_ctz(size / kLanes), [&](auto shift) NS_LAMBDA {
    mix_runs<(1 << decltype(shift)::value)>(x, scales, splat(1 / sqrtf(static_cast<float>(size))), width, out);
  });
  for (int distance = kHeldVectors * kLanes; distance < size; distance *= 2) {
    for (float* pair = out; pair < out + width; pair += 2 * distance) {
      for (int i = 0; i < distance; i += kLanes) {
        F32 a = load(pair + i), b = load(pair + distance + i);
        mix(a, b);
        store(pair + i, a);
        store(pair + distance + i, b);
      }
    }
  }
}

inline void transform_row(const Transform& transform, const float* x, int width, float* out) {
  if (const int32_t* const order = transform.order) {
    // Plain loads: the gather instructions are no faster on many CPUs, and Arm has none.
    NS_UNROLL for (int i = 0; i < width; ++i) out[i] = x[order[i]];
    x = out;
  }
  const float* const scales = transform.scales;
  if (transform.hadamard) return hadamard(x, scales, transform.hadamard, width, out);
  for (int i = 0; scales && i < width; i += kLanes) {
    store_some(out + i, load_some(x + i, width - i) * load_some(scales + i, width - i), width - i);
  }
}

}  // namespace nspeed::NS_ISA
