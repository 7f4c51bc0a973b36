// Kernels for layers that carry a state from token to token. A channel has a lane to itself, and tokens are taken one
// by one, so results do not depend on how channels or tokens are divided up.
#pragma once

#include "kernels/math.h"

namespace nspeed::NS_ISA {

inline void convolve(const float* const* rows, int taps, Rows weights, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    F32 sum = load_some(weights.data + taps * weights.stride + i, left);
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load_some(rows[tap] + i, left), load_some(weights.data + tap * weights.stride + i, left), sum);
    }
    store_some(out + i, sum, left);
  }
}

// log(1 + u) is 2 atanh(u / (2 + u)). That argument is at most a third, so eight terms reach a float's precision.
NS_INLINE F32 softplus(F32 x) {
  const F32 u = exp(splat(0.f) - abs(x)), z = u / (splat(2.f) + u), square = z * z;
  F32 series = splat(2.f / 15);
  NS_UNROLL for (int i = 0; i < 7; ++i) series = fma(series, square, splat(2.f / static_cast<float>(13 - 2 * i)));
  return fma(series, z, max(splat(0.f), x));
}

inline void scan(const Scan& operands, int rows, int width) {
  const Scan s = operands;  // A copy, which the stores cannot alias.
  for (int row = 0; row < rows; ++row) {
    const float* const b = s.b.data + row * s.b.stride;
    const float* const c = s.c.data + row * s.c.stride;
    for (int i = 0; i < width; i += kLanes) {
      const int left = width - i;
      const F32 x = load_some(s.x.data + row * s.x.stride + i, left);
      const F32 step = softplus(load_some(s.step.data + row * s.step.stride + i, left)), input = step * x;
      F32 y = x * load_some(s.skip + i, left);
      for (int n = 0, at = i * s.size; n < s.size; ++n, at += kLanes) {
        const F32 state = fma(exp(step * load(s.rates + at)), load(s.state + at), input * splat(b[n]));
        store(s.state + at, state);
        y = fma(state, splat(c[n]), y);
      }
      store_some(s.out.data + row * s.out.stride + i, y, left);
    }
  }
}

}  // namespace nspeed::NS_ISA
