// Paged attention in floats.
//
// Keys are stored transposed, so scores and outputs are both chains of FMAs in a
// fixed order, whichever queries share a tile.
#pragma once

#include "kernels/cache.h"
#include "kernels/softmax.h"

namespace nspeed::NS_ISA {

constexpr int kTileQueries = lesser(6, kFloatAccumulators);

// An inner loop reads this many vectors at a time, and prefetches for them.
template <class Head, int Vectors>
NS_INLINE void fetch_for(NextSpan& next) {
  repeat<ceil_div(Vectors * kLanes * Head::kBytes, kCacheLine)>([&](auto) NS_LAMBDA { next.fetch(); });
}

// The `step` of a span that these queries read.
template <class Head>
constexpr int fetch_step(int queries) {
  const int vectors = tile_vectors(kFloatAccumulators, tile_height(queries, kTileQueries));
  return ceil_div(lesser(kCacheLine, vectors * kLanes * Head::kBytes), ceil_div(queries, kTileQueries));
}

// scores[Q][kSpanTokens], in whole tiles.
template <class Head, int Q>
__attribute__((noinline)) void score_keys(Span& span, const float* queries, float* scores) {
  constexpr int V = tile_vectors(kFloatAccumulators, Q), kTileStep = kLanes * Head::kBytes;
  const int dim = span.cache.key_dim, last = (span.seen.stop - 1) / kLanes * kLanes;
  const bool is_scaled = Head::is_scaled(span.cache);
  NextSpan next = span.next;
  for (int at = span.seen.first; at <= last; at += V * kLanes) {
    const uint8_t* keys[V];
    F32 sums[Q][V];
    NS_UNROLL for (int v = 0; v < V; ++v) {
      keys[v] = span.keys<Head>(lesser(at + v * kLanes, last));
      NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v] = splat(0.f);
    }
    for (int d = 0; d < dim; ++d) {
      fetch_for<Head, V>(next);
      NS_UNROLL for (int v = 0; v < V; ++v) {
        const F32 key = Head::read(keys[v] + d * kTileStep);
        NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v] = fma(key, splat(queries[q * dim + d]), sums[q][v]);
      }
    }
    NS_UNROLL for (int v = 0; v < V; ++v) {
      const int tile = lesser(at + v * kLanes, last);
      if (is_scaled) {
        const F32 scales = span.key_scales<Head>(tile);
        NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v] = sums[q][v] * scales;
      }
      NS_UNROLL for (int q = 0; q < Q; ++q) store(scores + q * kSpanTokens + tile, sums[q][v]);
    }
  }
  span.next = next;
}

// Turns the scores of query q into the softmax's numerators, and writes the largest score and the numerators' sum.
inline __attribute__((noinline)) void weigh_scores(const Span& span, const Queries& queries, int q, float* scores,
                                                   float* totals) {
  totals[0] = adjust_scores(span, queries, q, scores);
  const F32 largest = splat(totals[0]);
  F32 sum = splat(0.f);
  int i = span.seen.first;
  for (const int stop = span.stop_of(queries.key_ranges[q]); i < stop; i += kLanes) {
    const F32 weights = exp(load(scores + i) - largest);
    store(scores + i, weights);
    sum = sum + weights;
  }
  for (; i < span.seen.stop; i += kLanes) store(scores + i, splat(0.f));
  totals[1] = reduce_sum(sum);
}

// weights[count][kSpanTokens] of the queries from `first` on: the numerators, times their values' scales.
template <class Head>
__attribute__((noinline)) void weigh_keys(Span& span, const Queries& queries, int first, int count, float* weights,
                                          float* states) {
  const int dim = span.cache.padded_dim;
  with_constant<1, kTileQueries>(count, [&](auto height) NS_LAMBDA {
    score_keys<Head, decltype(height)::value>(span, queries.values + first * span.cache.key_dim, weights);
  });
  for (int q = first; q < first + count; ++q, weights += kSpanTokens) {
    weigh_scores(span, queries, q, weights, states + q * (dim + kStateExtra) + dim);
    if (!Head::is_scaled(span.cache)) continue;
    for (int i = span.seen.first, stop = span.stop_of(queries.key_ranges[q]); i < stop; i += kLanes) {
      store(weights + i, load(weights + i) * keep_first(span.value_scales<Head>(i), stop - i, 0.f));
    }
  }
}

// Where a tile reads values: rows of `stride` bytes, for each page of the span.
struct ValueRows {
  const uint8_t* pages[kSpanPages];
  size_t stride;
};

// V vectors of each query's output, from `column` of the rows on.
template <class Head, int Q, int V>
__attribute__((noinline)) void sum_values(Span& span, const ValueRows& rows, int column, const float* weights,
                                          float* out) {
  const size_t stop = span.seen.stop, stride = rows.stride;
  F32 sums[Q][V];
  NS_UNROLL for (int q = 0; q < Q; ++q) { NS_UNROLL for (int v = 0; v < V; ++v) sums[q][v] = splat(0.f); }
  NextSpan next = span.next;
  for (size_t at = span.seen.first; at < stop;) {
    const uint8_t* row = rows.pages[at / kPageTokens] + column * Head::kBytes;
    const size_t end = at + kPageTokens < stop ? at + kPageTokens : stop;
    do {
      fetch_for<Head, V>(next);
      NS_UNROLL for (int v = 0; v < V; ++v) {
        const F32 value = Head::read(row + v * kLanes * Head::kBytes);
        NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v] = fma(value, splat(weights[q * kSpanTokens + at]), sums[q][v]);
      }
      row += stride;
    } while (++at < end);
  }
  span.next = next;
  NS_UNROLL for (int q = 0; q < Q; ++q) {
    NS_UNROLL for (int v = 0; v < V; ++v)
        store(out + q * (span.cache.padded_dim + kStateExtra) + v * kLanes, sums[q][v]);
  }
}

// `width` floats of the outputs of `count` queries.
template <class Head>
__attribute__((noinline)) void sum_rows(Span& span, const ValueRows& rows, int width, int count, const float* weights,
                                        float* out) {
  with_constant<1, kTileQueries>(count, [&](auto height) NS_LAMBDA {
    constexpr int Q = decltype(height)::value, V = tile_vectors(kFloatAccumulators, Q);
    int d = 0;
    for (; d + V * kLanes <= width; d += V * kLanes) sum_values<Head, Q, V>(span, rows, d, weights, out + d);
    for (; d < width; d += kLanes) sum_values<Head, Q, 1>(span, rows, d, weights, out + d);
  });
}

// Calls body(the first query, their number) for tiles of the queries [first, stop), with the span set to each.
template <class Body>
NS_INLINE void for_each_tile(Span& span, const Queries& queries, int first, int stop, Body&& body) {
  for (int count; first < stop; first += count) {
    count = tile_height(stop - first, kTileQueries);
    span.seen = Positions(span.start, queries.key_ranges + first, count);
    body(first, count);
  }
}

template <class Head>
void attend_span_as(Span& span, const Queries& queries, float* states) {
  const int dim = span.cache.padded_dim;
  ValueRows rows;
  rows.stride = dim * Head::kBytes;
  for (int at = span.seen.first; at < span.seen.stop; at += kPageTokens)
    rows.pages[at / kPageTokens] = span.values<Head>(at);
  alignas(kCacheLine) float weights[kTileQueries * kSpanTokens];
  for_each_tile(span, queries, 0, queries.count, [&](int first, int count) NS_LAMBDA {
    weigh_keys<Head>(span, queries, first, count, weights, states);
    sum_rows<Head>(span, rows, dim, count, weights, states + first * (dim + kStateExtra));
  });
}

// Values that are the ends of the keys are turned back into rows, this many floats at a time, for this many queries.
constexpr int kLatentWidth = tile_vectors(kFloatAccumulators, kTileQueries) * kLanes, kLatentQueries = 36;

template <class Head>
inline void read_latents(const Span& span, int d, float (&latents)[kSpanTokens][kLatentWidth]) {
  const int dim = span.cache.key_dim, from = dim - span.cache.value_dim + d;
  for (int at = span.seen.first; at < span.seen.stop; at += kLanes) {
    const uint8_t* const keys = span.keys<Head>(at);
    for (int column = 0; column < kLatentWidth; column += kLanes) {
      F32 tile[kLanes];
      NS_UNROLL for (int i = 0; i < kLanes; ++i) {
        tile[i] = Head::read(keys + lesser(from + column + i, dim - 1) * kLanes * Head::kBytes);
      }
      transpose(tile);
      NS_UNROLL for (int i = 0; i < kLanes; ++i) store(latents[at + i] + column, tile[i]);
    }
  }
}

template <class Stored>
void attend_latents(Span& span, const Queries& queries, float* states) {
  const int dim = span.cache.padded_dim;
  alignas(kCacheLine) float weights[kLatentQueries][kSpanTokens], latents[kSpanTokens][kLatentWidth];
  ValueRows rows;
  rows.stride = sizeof latents[0];
  for (int i = 0; i < kSpanPages; ++i) rows.pages[i] = reinterpret_cast<const uint8_t*>(latents[i * kPageTokens]);
  for (int done = 0, stop; done < queries.count; done = stop) {
    stop = done + tile_height(queries.count - done, kLatentQueries);
    for_each_tile(span, queries, done, stop, [&](int first, int count) NS_LAMBDA {
      weigh_keys<Stored>(span, queries, first, count, weights[first - done], states);
    });
    const size_t step = span.next.step;
    span.next.step = 0;  // The pass over the keys has fetched everything.
    for (int d = 0; d < dim; d += kLatentWidth) {
      span.seen = Positions(span.start, queries.key_ranges + done, stop - done);
      read_latents<Stored>(span, d, latents);
      for_each_tile(span, queries, done, stop, [&](int first, int count) NS_LAMBDA {
        sum_rows<Head<CacheType::kF32>>(span, rows, lesser(kLatentWidth, dim - d), count, weights[first - done],
                                        states + first * (dim + kStateExtra) + d);
      });
    }
    span.next.step = step;
  }
}

inline void attend_span(const HeadCache& cache, int number, const Queries& queries, float* states) {
  with_head(cache, [&](auto head) NS_LAMBDA {
    using Stored = decltype(head);
    Span span(cache, number, queries, fetch_step<Stored>(queries.count));
    if (cache.values_in_keys) return attend_latents<Stored>(span, queries, states);
    attend_span_as<Stored>(span, queries, states);
  });
}

}  // namespace nspeed::NS_ISA
