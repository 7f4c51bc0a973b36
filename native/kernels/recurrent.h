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

NS_INLINE float inverse_length(const float* x, int width, float eps) {
  F32 squares = splat(0.f);
  for (int i = 0; i < width; i += kLanes) {
    const F32 part = load_some(x + i, width - i);
    squares = fma(part, part, squares);
  }
  return 1.f / sqrtf(reduce_sum(squares) + eps);
}

// The sum of factors[i] * row(i), in four chains to hide the latency of an FMA.
template <class Row>
NS_INLINE F32 weighted_rows(const float* factors, int count, Row&& row) {
  F32 sums[4] = {splat(0.f), splat(0.f), splat(0.f), splat(0.f)};
  int i = 0;
  for (; i + 4 <= count; i += 4) {
    NS_UNROLL for (int j = 0; j < 4; ++j) sums[j] = fma(row(i + j), splat(factors[i + j]), sums[j]);
  }
  for (; i < count; ++i) sums[0] = fma(row(i), splat(factors[i]), sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The state's columns are independent, so one vector of them goes through kLanes tokens at a time. With heads of 128,
// those columns take 8 kB and the tokens' queries and keys 16 kB, which stay in an L1 cache.
inline void delta_rule(const DeltaRule& operands, int rows) {
  const DeltaRule d = operands;  // A copy, which the stores cannot alias.
  for (int first = 0; first < rows; first += kLanes) {
    const int tokens = lesser(kLanes, rows - first);
    const auto at = [&](Rows from, int token) NS_LAMBDA { return from.data + (first + token) * from.stride; };
    float decays[kLanes] = {}, strengths[kLanes] = {}, q_scales[kLanes], k_scales[kLanes];
    for (int token = 0; token < tokens; ++token) {
      decays[token] = *at(d.step, token) + d.step_bias;
      strengths[token] = *at(d.strength, token);
      q_scales[token] = inverse_length(at(d.q, token), d.key_dim, d.eps) / sqrtf(static_cast<float>(d.key_dim));
      k_scales[token] = inverse_length(at(d.k, token), d.key_dim, d.eps);
    }
    store(decays, exp(splat(d.rate) * softplus(load(decays))));
    store(strengths, times_sigmoid(splat(1.f), load(strengths)));
    for (int column = 0; column < d.value_dim; column += kLanes) {
      const int left = d.value_dim - column;
      float* const state = d.after + column * d.key_dim;
      const float* old = first ? state : d.before + column * d.key_dim;
      for (int token = 0; token < tokens; ++token, old = state) {
        const float* const k = at(d.k, token);
        const F32 decay = splat(decays[token]), k_scale = splat(k_scales[token]);
        const F32 recalled = weighted_rows(k, d.key_dim, [&](int i) NS_LAMBDA { return load(old + i * kLanes); });
        const F32 error = load_some(at(d.v, token) + column, left) - recalled * k_scale * decay;
        const F32 change = error * splat(strengths[token]) * k_scale;
        const F32 y = weighted_rows(at(d.q, token), d.key_dim, [&](int i) NS_LAMBDA {
          const F32 row = fma(splat(k[i]), change, load(old + i * kLanes) * decay);
          store(state + i * kLanes, row);
          return row;
        });
        store_some(at(d.out, token) + column, y * splat(q_scales[token]), left);
      }
    }
  }
}

}  // namespace nspeed::NS_ISA
