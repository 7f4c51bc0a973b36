// Kernels for layers that carry a state from token to token. A channel has a lane to itself, and tokens are taken one
// by one, so results do not depend on how channels or tokens are divided up.
#pragma once

#include "kernels/math.h"

namespace nspeed::NS_ISA {

inline void convolve(const float* const* rows, int taps, Rows weights, Activation activation, int width, float* out) {
  const auto vector = [&](int i, int count) NS_LAMBDA {
    F32 sum = load_some(weights.data + taps * weights.stride + i, count);
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load_some(rows[tap] + i, count), load_some(weights.data + tap * weights.stride + i, count), sum);
    }
    store_some(out + i, activate(activation, 0.f, sum), count);
  };
  const int whole = width / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) vector(i, kLanes);
  if (whole < width) vector(whole, width - whole);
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

// Calls body(i, chain) for each row i of a state. Sums go in two chains, to hide the latency of an FMA.
template <class Body>
NS_INLINE void each_row(int rows, Body&& body) {
  int i = 0;
  for (; i + 4 <= rows; i += 4) {
    NS_UNROLL for (int j = 0; j < 4; ++j) body(i + j, j % 2);
  }
  for (; i < rows; ++i) body(i, 0);
}

// Up to kLanes tokens of a head. Its columns are independent, so one vector of them at a time goes through these
// tokens. With heads of 128, those columns take 8 kB and the tokens' queries and keys 16 kB, which stay in an L1 cache.
struct TokenBlock {
  HeadScan head;  // A copy, which the stores cannot alias.
  int first, tokens, rows;
  float steps[kLanes] = {}, decays[kLanes];

  NS_INLINE TokenBlock(const HeadScan& scan, int start, int all)
      : head(scan), first(start), tokens(lesser(kLanes, all - start)), rows(all) {
    for (int token = 0; token < tokens; ++token) steps[token] = *at(head.step, token) + head.step_bias;
    store(steps, softplus(load(steps)));
    store(decays, exp(splat(head.rate) * load(steps)));
  }

  NS_INLINE float* at(Rows from, int token) const { return from.data + (first + token) * from.stride; }
  NS_INLINE float* state(int column) const { return head.after + column * head.key_dim; }
  NS_INLINE const float* before(int column) const {
    return first ? state(column) : head.before + column * head.key_dim;
  }

  // A head's rows lie far apart in their buffers, which the hardware does not foresee.
  NS_INLINE void prefetch_next(int token, int column) const {
    if (first + token + kLanes >= rows) return;
    const auto ahead = [&](Rows of, int i) NS_LAMBDA { prefetch(at(of, token + kLanes), i * sizeof(float)); };
    ahead(head.v, column);
    ahead(head.out, column);
    for (int i = column; i < head.key_dim; i += head.value_dim) {
      ahead(head.q, i);
      ahead(head.k, i);
    }
  }

  // S = S * decay + k change. It returns q S, and hands each new row to `also`.
  template <class Also>
  NS_INLINE F32 update(int token, int column, F32 change, Also&& also) const {
    const float *const q = at(head.q, token), *const k = at(head.k, token);
    float* const to = state(column);
    const float* const from = token ? to : before(column);
    const F32 decay = splat(decays[token]);
    F32 sums[2] = {splat(0.f), splat(0.f)};
    each_row(head.key_dim, [&](int i, int chain) NS_LAMBDA {
      const F32 row = fma(splat(k[i]), change, load(from + i * kLanes) * decay);
      store(to + i * kLanes, row);
      sums[chain] = fma(row, splat(q[i]), sums[chain]);
      also(i, chain, row);
    });
    return sums[0] + sums[1];
  }

  // For the last token. A decoding step reads the state from memory, so the next columns set out meanwhile.
  NS_INLINE F32 update_last(int column, F32 change) const {
    const float* const next = before(column) + kLanes * head.key_dim;
    return update(tokens - 1, column, change, [&](int i, int, F32) NS_LAMBDA { prefetch(next, i * kCacheLine); });
  }
};

inline void ssd(const HeadScan& head, float skip, int rows) {
  for (int first = 0; first < rows; first += kLanes) {
    const TokenBlock block(head, first, rows);
    for (int column = 0; column < head.value_dim; column += kLanes) {
      const int left = head.value_dim - column;
      for (int token = 0; token < block.tokens; ++token) {
        block.prefetch_next(token, column);
        const F32 x = load_some(block.at(head.v, token) + column, left), change = x * splat(block.steps[token]);
        const F32 y = token + 1 == block.tokens ? block.update_last(column, change)
                                                : block.update(token, column, change, [](int, int, F32) NS_LAMBDA {});
        store_some(block.at(head.out, token) + column, fma(x, splat(skip), y), left);
      }
    }
  }
}

// The pass that writes a token's state also sums what the next key recalls from it, in the order of a pass of its own.
inline void delta_rule(const HeadScan& head, Rows strength, float eps, int rows) {
  for (int first = 0; first < rows; first += kLanes) {
    const TokenBlock block(head, first, rows);
    float strengths[kLanes] = {}, q_scales[kLanes], k_scales[kLanes];
    for (int token = 0; token < block.tokens; ++token) {
      strengths[token] = *block.at(strength, token);
      q_scales[token] = inverse_length(block.at(head.q, token), head.key_dim, eps) / sqrtf(1.f * head.key_dim);
      k_scales[token] = inverse_length(block.at(head.k, token), head.key_dim, eps);
    }
    store(strengths, times_sigmoid(splat(1.f), load(strengths)));
    for (int column = 0; column < head.value_dim; column += kLanes) {
      const int left = head.value_dim - column;
      const float *key = block.at(head.k, 0), *const before = block.before(column);
      F32 recalled[2] = {splat(0.f), splat(0.f)};
      const auto recall = [&](int i, int chain, F32 row)
                              NS_LAMBDA { recalled[chain] = fma(row, splat(key[i]), recalled[chain]); };
      each_row(head.key_dim, [&](int i, int chain) NS_LAMBDA { recall(i, chain, load(before + i * kLanes)); });
      for (int token = 0; token < block.tokens; ++token) {
        block.prefetch_next(token, column);
        const F32 k_scale = splat(k_scales[token]), v = load_some(block.at(head.v, token) + column, left);
        const F32 error = v - (recalled[0] + recalled[1]) * k_scale * splat(block.decays[token]);
        const F32 change = error * splat(strengths[token]) * k_scale;
        const bool is_last = token + 1 == block.tokens;
        key = block.at(head.k, token + !is_last);
        recalled[0] = recalled[1] = splat(0.f);
        const F32 y = is_last ? block.update_last(column, change) : block.update(token, column, change, recall);
        store_some(block.at(head.out, token) + column, y * splat(q_scales[token]), left);
      }
    }
  }
}

}  // namespace nspeed::NS_ISA
