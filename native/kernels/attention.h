// Attention over the paged cache. Keys are stored transposed, so scores and outputs are both chains of FMAs in a
// fixed order, whichever queries share a tile.
#pragma once

#include "kernels/math.h"

namespace nspeed::NS_ISA {

constexpr int kTileQueries = lesser(6, kFloatAccumulators);

template <Number Type>
struct Head {
  static constexpr int kBytes = number_bytes(Type);
  const HeadCache& cache;

  // Of the tile that holds `position`.
  uint8_t* keys(unsigned position) const {
    return page(position) + position % kPageTokens / kLanes * kLanes * cache.head_dim * kBytes;
  }
  uint8_t* values(unsigned position) const {
    return page(position) + (kPageTokens * cache.head_dim + position % kPageTokens * cache.padded_dim) * kBytes;
  }
  uint8_t* page(unsigned position) const { return cache.pages[position / kPageTokens] + cache.offset; }
};

template <Number Type>
NS_INLINE void store_cached(uint8_t* to, F32 a) {
  if constexpr (Type == Number::kF16) return store_f16(reinterpret_cast<uint16_t*>(to), clamp_to_half(a));
  store(to, as_int(a));
}

template <Number Type>
inline void cache_store_as(Head<Type> head, int position, const float* key, const float* value) {
  constexpr int kBytes = Head<Type>::kBytes;
  const int dim = head.cache.head_dim;
  uint8_t* const keys = head.keys(position) + position % kLanes * kBytes;
  uint8_t* const values = head.values(position);
  for (int d = 0; d < dim; d += kLanes) {
    store_cached<Type>(values + d * kBytes, load_some(value + d, dim - d));
    alignas(kCacheLine) uint8_t converted[kLanes * kBytes];
    store_cached<Type>(converted, load_some(key + d, dim - d));
    for (int i = 0; i < lesser(kLanes, dim - d); ++i) {
      memcpy(keys + (d + i) * kLanes * kBytes, converted + i * kBytes, kBytes);
    }
  }
}

// scores[Q][kSpanTokens] for `count` positions from `start`, rounded up to whole tiles.
template <int Q, Number Type>
inline void score_keys(Head<Type> head, int start, int count, const float* queries, float* scores) {
  constexpr int V = tile_vectors(kFloatAccumulators, Q), kTileStep = kLanes * Head<Type>::kBytes;
  const int dim = head.cache.head_dim, stride = head.cache.padded_dim;
  for (int at = 0; at < count; at += V * kLanes) {
    const uint8_t *keys[V], *values[V];
    F32 sums[Q][V];
    NS_UNROLL for (int v = 0; v < V; ++v) {
      const int position = start + lesser(at + v * kLanes, (count - 1) / kLanes * kLanes);
      keys[v] = head.keys(position);
      values[v] = head.values(position);
      NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v] = splat(0.f);
    }
    for (int d = 0; d < dim; ++d) {
      F32 key[V];
      NS_UNROLL for (int v = 0; v < V; ++v) {
        key[v] = load_numbers(Type, keys[v] + d * kTileStep);
        if constexpr (Q < kTileQueries) prefetch(values[v], d * kTileStep);  // Full tiles find the span in the cache.
      }
      NS_UNROLL for (int q = 0; q < Q; ++q) {
        const F32 query = splat(queries[q * stride + d]);
        NS_UNROLL for (int v = 0; v < V; ++v) sums[q][v] = fma(key[v], query, sums[q][v]);
      }
    }
    NS_UNROLL for (int q = 0; q < Q; ++q) {
      NS_UNROLL for (int v = 0; v < V; ++v) store(scores + q * kSpanTokens + at + v * kLanes, sums[q][v]);
    }
  }
}

// Turns the first `visible` scores into weights, zeroes them up to `count`, and writes their maximum and sum.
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
template <int Q, int V, Number Type>
inline void sum_values(Head<Type> head, int start, int count, const float* weights, int d, float* states) {
  constexpr int kBytes = Head<Type>::kBytes;
  const int dim = head.cache.padded_dim;
  F32 sums[Q][V];
  NS_UNROLL for (int q = 0; q < Q; ++q) { NS_UNROLL for (int v = 0; v < V; ++v) sums[q][v] = splat(0.f); }
  for (int page = 0; page < count; page += kPageTokens) {
    const uint8_t* row = head.values(start + page) + d * kBytes;
    for (int i = page; i < lesser(page + kPageTokens, count); ++i, row += dim * kBytes) {
      F32 value[V];
      NS_UNROLL for (int v = 0; v < V; ++v) value[v] = load_numbers(Type, row + v * kLanes * kBytes);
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

template <int Q, Number Type>
inline void attend_tile(Head<Type> head, int start, const float* queries, const int* visible, float* states) {
  constexpr int V = tile_vectors(kFloatAccumulators, Q);
  const int dim = head.cache.padded_dim, count = lesser(kSpanTokens, visible[Q - 1] - start);
  alignas(kCacheLine) float scores[Q * kSpanTokens];
  score_keys<Q>(head, start, count, queries, scores);
  for (int q = 0; q < Q; ++q) {
    float* totals = states + q * (dim + kStateExtra) + dim;
    weigh_scores(scores + q * kSpanTokens, lesser(kSpanTokens, visible[q] - start), count, totals);
  }
  int d = 0;
  for (; d + V * kLanes <= dim; d += V * kLanes) sum_values<Q, V>(head, start, count, scores, d, states);
  for (; d < dim; d += kLanes) sum_values<Q, 1>(head, start, count, scores, d, states);
}

template <class Body>
NS_INLINE void with_head(const HeadCache& cache, Body&& body) {
  cache.number == Number::kF16 ? body(Head<Number::kF16>{cache}) : body(Head<Number::kF32>{cache});
}

inline void cache_store(const HeadCache& cache, int position, const float* key, const float* value) {
  with_head(cache, [&](auto head) NS_LAMBDA { cache_store_as(head, position, key, value); });
}

inline void attend_span(const HeadCache& cache, int span, const float* queries, const int* visible, int count,
                        float* states) {
  const int dim = cache.padded_dim;
  with_head(cache, [&](auto head) NS_LAMBDA {
    for (int q = 0; q < count; q += kTileQueries) {
      with_constant<1, kTileQueries>(count - q, [&](auto tile) NS_LAMBDA {
        attend_tile<decltype(tile)::value>(head, span * kSpanTokens, queries + q * dim, visible + q,
                                           states + q * (dim + kStateExtra));
      });
    }
  });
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
