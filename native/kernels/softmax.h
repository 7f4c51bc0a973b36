// The online softmax of FlashAttention: each span of positions is weighed by itself, and the spans are then merged.
#pragma once

#include "kernels/math.h"
#include "kernels/span.h"

namespace nspeed::NS_ISA {

// Applies the soft cap, ALiBi, the relative position bias and the attention mask to the scores of query q, in whole
// pages, and returns the largest.
NS_INLINE float adjust_scores(const Span& span, const Queries& queries, int q, float* scores) {
  const KeyRange key_range = queries.key_ranges[q];
  const int first = span.seen.first, stop = span.stop_of(key_range);
  for (int i = first; queries.softcap != 0 && i < stop; i += kLanes)
    store(scores + i, softcap(load(scores + i), queries.softcap));
  for (int i = first; key_range.slope != 0 && i < stop; i += kLanes) {
    const F32 distance = lane_numbers() + splat(static_cast<float>(span.start + i - (key_range.stop - 1)));
    store(scores + i, fma(distance, splat(key_range.slope), load(scores + i)));
  }
  for (int i = first; key_range.bias && i < stop; i += kLanes) {
    const int offset = lesser(span.start + i - key_range.position, queries.reach), lowest = -queries.reach - kLanes;
    store(scores + i, load(scores + i) + load(key_range.bias + (offset < lowest ? lowest : offset)));
  }
  for (int i = first; i < key_range.first - span.start; ++i) scores[i] = -INFINITY;
  for (int i = stop / kLanes * kLanes; i < ceil_div(stop, kPageTokens) * kPageTokens; i += kLanes) {
    store(scores + i, i < stop ? keep_first(load(scores + i), stop - i, -INFINITY) : splat(-INFINITY));
  }
  F32 even = splat(-INFINITY), odd = even;
  for (int i = first; i < stop; i += kPageTokens) {
    even = max(even, load(scores + i));
    odd = max(odd, load(scores + i + kLanes));
  }
  return reduce_max(max(even, odd));
}

inline void merge_states(float* state, const float* next, int count, int dim) {
  for (; count > 0; --count, state += dim + kStateExtra, next += dim + kStateExtra) {
    const bool stays = state[dim] > next[dim];
    const float largest = stays ? state[dim] : next[dim];
    const F32 share = exp(splat(-fabsf(state[dim] - next[dim])));
    // Chosen by address, since a branch here cannot be predicted.
    const float* const both[] = {state, next};
    const float *const whole = both[!stays], *const scaled = both[stays];
    for (int d = 0; d < dim; d += kLanes) store(state + d, fma(load(scaled + d), share, load(whole + d)));
    state[dim + 1] = scaled[dim + 1] * reduce_max(share) + whole[dim + 1];
    state[dim] = largest;
  }
}

}  // namespace nspeed::NS_ISA
