// Paged attention with an online softmax, as in FlashAttention.
//
// Keys are stored transposed, so scores and outputs are both chains of FMAs in a
// fixed order, whichever queries share a tile.
#pragma once

#include "kernels/cache.h"

namespace nspeed::NS_ISA {

constexpr int kTileQueries = lesser(6, kFloatAccumulators);
// A head's share of a page is too short for the hardware to notice as a stream, so it is fetched this far ahead.
constexpr int kAheadTokens = 2 * kPageTokens;

// `count` positions of a span, from a whole vector on, of which a tile of queries reads the keys and then the values.
template <CacheType Type>
struct Span : Head<Type> {
  int start, count;
  int length;  // Of the sequence.

  // The address to prefetch: kAheadTokens past the keys or values of the tile that is `at` positions into the span.
  const uint8_t* after_keys(int at) const {
    const int next = at + kAheadTokens, tiled = ceil_div(count, kLanes) * kLanes;
    return next < tiled ? this->keys(start + next) : this->values(start + (next - tiled) % tiled);
  }
  const uint8_t* after_values(int at) const {
    const int next = start + at + kAheadTokens, tiled = ceil_div(length, kLanes) * kLanes;
    if (next < start + count) return this->values(next);
    return next < tiled ? this->keys(next) : this->keys((next - tiled) % tiled) + this->cache.head_bytes;
  }
};

// scores[Q][kSpanTokens], rounded up to whole tiles.
template <int Q, CacheType Type>
inline void score_keys(const Span<Type>& span, const float* queries, float* scores) {
  constexpr int V = tile_vectors(kFloatAccumulators, Q), kTileStep = kLanes * Head<Type>::kBytes;
  const int dim = span.cache.key_dim, last = (span.count - 1) / kLanes * kLanes;
  const bool is_scaled = span.is_scaled();
  for (int at = 0; at < span.count; at += V * kLanes) {
    const uint8_t *keys[V], *ahead[V];
    F32 sums[Q][V];
    NS_UNROLL for (int v = 0; v < V; ++v) {
      keys[v] = span.keys(span.start + lesser(at + v * kLanes, last));
      ahead[v] = span.after_keys(at + v * kLanes);
      NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v] = splat(0.f);
    }
    for (int d = 0; d < dim; ++d) {
      F32 key[V];
      NS_UNROLL for (int v = 0; v < V; ++v) {
        key[v] = span.read(keys[v] + d * kTileStep);
        if constexpr (Q < kTileQueries) prefetch(ahead[v], d * kTileStep);  // Full tiles are bound by arithmetic.
      }
      NS_UNROLL for (int q = 0; q < Q; ++q) {
        const F32 query = splat(queries[q * dim + d]);
        NS_UNROLL for (int v = 0; v < V; ++v) sums[q][v] = fma(key[v], query, sums[q][v]);
      }
    }
    NS_UNROLL for (int v = 0; v < V; ++v) {
      if (is_scaled) {
        const F32 scales = span.read_scales(span.key_scales(span.start + lesser(at + v * kLanes, last)));
        NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v] = sums[q][v] * scales;
      }
      NS_UNROLL for (int q = 0; q < Q; ++q) store(scores + q * kSpanTokens + at + v * kLanes, sums[q][v]);
    }
  }
}

// Applies the soft cap, ALiBi, the relative position bias and the attention mask to a query's first `seen` scores,
// which are those of the positions from `start` on.
inline void adjust_scores(float* scores, int start, int seen, KeyRange key_range, float cap, int reach) {
  for (int i = 0; cap != 0 && i < seen; i += kLanes) store(scores + i, softcap(load(scores + i), cap));
  for (int i = 0; key_range.slope != 0 && i < seen; i += kLanes) {
    const F32 distance = lane_numbers() + splat(static_cast<float>(start + i - (key_range.stop - 1)));
    store(scores + i, fma(distance, splat(key_range.slope), load(scores + i)));
  }
  for (int i = 0; key_range.bias && i < seen; i += kLanes) {
    const int offset = lesser(start + i - key_range.position, reach), lowest = -reach - kLanes;
    store(scores + i, load(scores + i) + load(key_range.bias + (offset < lowest ? lowest : offset)));
  }
  for (int i = 0; i < key_range.first - start; ++i) scores[i] = -INFINITY;
}

// The softmax's numerators: exponentiates the first `visible` scores, zeroes them up to `count`, and writes their
// maximum and sum.
inline void weigh_scores(float* scores, int visible, int count, float* totals) {
  F32 largest = splat(-INFINITY), sum = splat(0.f);
  for (int i = 0; i < visible; i += kLanes)
    largest = max(largest, keep_first(load(scores + i), visible - i, -INFINITY));
  totals[0] = reduce_max(largest);
  largest = splat(totals[0]);
  int i = 0;
  for (; i < visible; i += kLanes) {
    const F32 weights = keep_first(exp(load(scores + i) - largest), visible - i, 0.f);
    store(scores + i, weights);
    sum = sum + weights;
  }
  for (; i < count; i += kLanes) store(scores + i, splat(0.f));
  totals[1] = reduce_sum(sum);
}

// V vectors of each query's output, from dimension d on.
template <int Q, int V, CacheType Type>
inline void sum_values(const Span<Type>& span, const float* weights, int d, float* states) {
  constexpr int kBytes = Head<Type>::kBytes;
  const int dim = span.cache.padded_dim;
  F32 sums[Q][V];
  NS_UNROLL for (int q = 0; q < Q; ++q) { NS_UNROLL for (int v = 0; v < V; ++v) sums[q][v] = splat(0.f); }
  for (int tile = 0; tile < span.count; tile += kLanes) {
    const uint8_t* const rows = span.values(span.start + tile);
    const uint8_t* const ahead = Q < kTileQueries ? span.after_values(tile) : rows;
    const int stop = lesser(tile + kLanes, span.count);
    for (int i = tile, at = d * kBytes; i < stop; ++i, at += dim * kBytes) {
      if constexpr (Q < kTileQueries) prefetch_range(ahead, at, V * kLanes * kBytes);
      F32 value[V];
      NS_UNROLL for (int v = 0; v < V; ++v) value[v] = span.read(rows + at + v * kLanes * kBytes);
      NS_UNROLL for (int q = 0; q < Q; ++q) {
        const F32 weight = splat(weights[q * kSpanTokens + i]);
        NS_UNROLL for (int v = 0; v < V; ++v) sums[q][v] = fma(value[v], weight, sums[q][v]);
      }
    }
  }
  NS_UNROLL for (int q = 0; q < Q; ++q) {
    NS_UNROLL for (int v = 0; v < V; ++v) store(states + q * (dim + kStateExtra) + d + v * kLanes, sums[q][v]);
  }
}

template <int Q, CacheType Type>
inline void attend_tile(const Span<Type>& span, const Queries& queries, float* states) {
  constexpr int V = tile_vectors(kFloatAccumulators, Q);
  const int dim = span.cache.padded_dim;
  alignas(kCacheLine) float scores[Q * kSpanTokens];
  score_keys<Q>(span, queries.values, scores);
  for (int q = 0; q < Q; ++q) {
    float* const weights = scores + q * kSpanTokens;
    const int seen = lesser(span.count, queries.key_ranges[q].stop - span.start);
    adjust_scores(weights, span.start, seen, queries.key_ranges[q], queries.softcap, queries.reach);
    weigh_scores(weights, seen, span.count, states + q * (dim + kStateExtra) + dim);
    for (int i = 0; span.is_scaled() && i < seen; i += kLanes) {
      const F32 scales = span.read_scales(span.value_scales(span.start + i));
      store(weights + i, load(weights + i) * keep_first(scales, seen - i, 0.f));
    }
  }
  int d = 0;
  for (; d + V * kLanes <= dim; d += V * kLanes) sum_values<Q, V>(span, scores, d, states);
  for (; d < dim; d += kLanes) sum_values<Q, 1>(span, scores, d, states);
}

template <CacheType Type>
void attend_span_as(Head<Type> head, int start, const Queries& queries, float* states) {
  const int length = queries.key_ranges[queries.count - 1].stop;
  for (int q = 0; q < queries.count; q += kTileQueries) {
    with_constant<1, kTileQueries>(queries.count - q, [&](auto tile) NS_LAMBDA {
      constexpr int Q = decltype(tile)::value;
      const KeyRange* const key_ranges = queries.key_ranges + q;
      // A position keeps its lane, and a masked one adds an exact zero, so sums do not depend on where a tile begins.
      const int first = key_ranges->first > start ? key_ranges->first / kLanes * kLanes : start;
      const Span<Type> span = {head, first, lesser(start + kSpanTokens, key_ranges[Q - 1].stop) - first, length};
      attend_tile<Q>(span, {queries.values + q * head.cache.key_dim, key_ranges, Q, queries.softcap, queries.reach},
                     states + q * (head.cache.padded_dim + kStateExtra));
    });
  }
}

inline void attend_span(const HeadCache& cache, int span, const Queries& queries, float* states) {
  with_head(cache, [&](auto head) NS_LAMBDA { attend_span_as(head, span * kSpanTokens, queries, states); });
}

inline void merge_state(float* state, const float* next, int dim) {
  const float largest = state[dim] > next[dim] ? state[dim] : next[dim];
  const F32 old_share = exp(splat(state[dim] - largest)), new_share = exp(splat(next[dim] - largest));
  // The last vector holds the sum of the weights, which merges as the outputs do.
  for (int d = 0; d < dim + kStateExtra; d += kLanes) {
    const int used = d < dim ? kLanes : 2;
    store(state + d,
          fma(keep_first(load(next + d), used, 0.f), new_share, keep_first(load(state + d), used, 0.f) * old_share));
  }
  state[dim] = largest;
}

}  // namespace nspeed::NS_ISA
