// Attention in integers, over the rotated int8 cache. Queries and the softmax's weights are rounded to 16 bits, which
// adds next to nothing to the cache's own error, and multiplies twice as fast as floats.
//
// Keys and values are both stored in tiles of 16 lanes x 4 bytes, where the four are summed over: a head's keys are
// [16 tokens][dim / 4][token][4 dims], and its values [4 tokens][dim][token]. Integer sums are exact, so results do
// not depend on which queries share a tile.
#pragma once

#include "kernels/cache.h"
#include "kernels/softmax.h"

namespace nspeed::NS_ISA {

using RotatedHead = Head<CacheType::kRotatedInt8>;

constexpr int kWordTileQueries = lesser(6, kWordAccumulators);
// A word up to this is the sum of two signed bytes' worth, for layers that multiply those apart.
constexpr int kLargestWord = 127 * 257;

// Writes the row's codes, with the layer's bias.
inline void round_row(const float* row, int dim, F32 factor, uint8_t* codes) {
  for (int d = 0; d < dim; d += kLanes)
    store_i8(reinterpret_cast<int8_t*>(codes + d), round_to_int(load(row + d) * factor));
  for (int d = 0; d < dim; ++d) codes[d] ^= WordDot::kBias;
}

inline void cache_store_int8(const HeadCache& cache, int position, const float* key, const float* value) {
  const RotatedHead head = {cache};
  float* const key_scale = reinterpret_cast<float*>(head.key_scales(position));
  float* const value_scale = reinterpret_cast<float*>(head.value_scales(position));
  uint8_t codes[kMaxHeadDim];
  round_row(key, cache.key_dim, choose_scale(key, cache.key_dim, key_scale), codes);
  uint8_t* const keys = head.keys(position) + position % kLanes * 4;
  for (int d = 0; d < cache.key_dim; d += 4) memcpy(keys + d * kLanes, codes + d, 4);
  round_row(value, cache.value_dim, choose_scale(value, cache.value_dim, value_scale), codes);
  uint8_t* const values = head.values(position / 4 * 4) + position % 4;
  for (int d = 0, dim = cache.value_dim; d < dim; ++d) values[4 * d] = codes[d];
  // Rounding the weights would lose a value's NaN, while a score's reaches their sum.
  if (*key_scale != *key_scale || *value_scale != *value_scale) *key_scale = NAN;
}

// What follows the words of a row.
struct WordScale {
  float scale;
  uint32_t correction;  // For the codes' bias. Sums may wrap around on their way.
};

// Rounds whole vectors of x, whose extreme is `largest`, to words. Those may take the place of x.
NS_INLINE WordScale round_to_words(const float* x, int count, float largest, int limit, void* words) {
  const float scale = largest / static_cast<float>(limit);
  const F32 factor = splat(scale > 1e-37f ? 1 / scale : 0.f);
  I32 sum = splat_int(0);
  for (int i = 0; i < count; i += kLanes) {
    const I32 rounded = round_to_int(load(x + i) * factor);
    WordDot::store_words(static_cast<uint8_t*>(words) + 2 * i, rounded);
    sum = sum + rounded;
  }
  uint32_t lanes[kLanes], total = 0;
  store(lanes, sum);
  for (const uint32_t lane : lanes) total -= lane;
  return {scale, total * WordDot::kBias};
}

// The floats become as many words, and a WordScale.
inline void round_query(float* query, int dim) {
  const int limit = dim <= 512 ? kLargestWord : kLargestWord / 2;  // A score must fit in 32 bits.
  const WordScale scale = round_to_words(query, dim, extreme(query, dim), limit, query);
  memcpy(query + dim / 2, &scale, sizeof scale);
}

template <int Q, int V>
NS_INLINE void add_tile(WordDot (&sums)[Q][V], int v, const uint8_t* codes, const uint8_t* words, size_t row_bytes) {
  repeat<2>([&](auto half) NS_LAMBDA {
    constexpr int kHalf = decltype(half)::value;
    const I32 operand = WordDot::operand<kHalf>(load_int(codes));
    NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v].template add<kHalf>(operand, words + q * row_bytes);
  });
}

// scores[Q][kSpanTokens], in whole tiles.
template <int Q>
__attribute__((noinline)) void score_codes(Span& span, const float* queries, float* scores) {
  constexpr int V = tile_vectors(kWordAccumulators, Q);
  const size_t dim = span.cache.key_dim;
  const int last = (span.seen.stop - 1) / kLanes * kLanes;
  WordScale scales[Q];
  NS_UNROLL for (int q = 0; q < Q; ++q) memcpy(scales + q, queries + q * dim + dim / 2, sizeof(WordScale));
  NextSpan next = span.next;
  for (int at = span.seen.first; at <= last; at += V * kLanes) {
    const uint8_t* keys[V];
    WordDot sums[Q][V];
    NS_UNROLL for (int v = 0; v < V; ++v) {
      keys[v] = span.keys<RotatedHead>(lesser(at + v * kLanes, last));
      NS_UNROLL for (int q = 0; q < Q; ++q) sums[q][v].start(scales[q].correction);
    }
    const uint8_t* words = reinterpret_cast<const uint8_t*>(queries);
    size_t offset = 0;
    do {
      NS_UNROLL for (int v = 0; v < V; ++v) {
        next.fetch();
        add_tile(sums, v, keys[v] + offset, words, dim * sizeof(float));
      }
      words += 8;
    } while ((offset += kCacheLine) < dim * kLanes);
    NS_UNROLL for (int v = 0; v < V; ++v) {
      const int tile = lesser(at + v * kLanes, last);
      const F32 key_scales = span.key_scales<RotatedHead>(tile);
      NS_UNROLL for (int q = 0; q < Q; ++q) {
        store(scores + q * kSpanTokens + tile, to_float(sums[q][v].total()) * key_scales * splat(scales[q].scale));
      }
    }
  }
  span.next = next;
}

// e^x for x <= 0, within 3e-6, which is finer than a word. It is exactly 0 from 2^-87 down, long before products become
// subnormal. The chains are long, so the two take turns.
NS_INLINE void short_exp(F32 (&x)[2]) {
  // The power of two has its exponent lowered by 40, and the series makes up for that.
  const F32 log2e = splat(1.44269504f), shift = splat(kRoundingShift + 87);
  constexpr float kMinimax[] = {0.00958287f, 0.05590648f, 0.24024099f, 0.69312419f,
                                1.f};  // Of 2^r, for r up to a half.
  F32 r[2], power[2];
  NS_UNROLL for (int i = 0; i < 2; ++i) {
    const F32 clamped = max(splat(-87 / 1.44269504f), x[i]), shifted = fma(clamped, log2e, shift);
    r[i] = fma(clamped, log2e, shift - shifted);
    power[i] = as_float(as_int(shifted) << 23);
    x[i] = splat(kMinimax[0] * 0x1p40f);
  }
  NS_UNROLL for (int term = 1; term < 5; ++term) {
    NS_UNROLL for (int i = 0; i < 2; ++i) x[i] = fma(x[i], r[i], splat(kMinimax[term] * 0x1p40f));
  }
  NS_UNROLL for (int i = 0; i < 2; ++i) x[i] = x[i] * power[i];
}

// Turns the scores up to `stop` into the softmax's numerators, times their values' scales. `totals` has the largest
// score, and gets the numerators' sum. Returns the largest result.
NS_INLINE float weigh_codes(const Span& span, float* scores, int stop, float* totals) {
  const F32 top = splat(totals[0]);
  F32 sum = splat(0.f), largest = splat(0.f);
  const auto weigh_page = [&](int at, auto keep) NS_LAMBDA {
    F32 weights[] = {load(scores + at) - top, load(scores + at + kLanes) - top};
    short_exp(weights);
    sum = sum + (weights[0] + weights[1]);
    NS_UNROLL for (int i = 0; i < 2; ++i, at += kLanes) {
      weights[i] = keep(weights[i] * span.value_scales<RotatedHead>(at), at);
      store(scores + at, weights[i]);
    }
    largest = max(largest, max(weights[0], weights[1]));
  };
  int at = span.seen.first;
  for (; at + kPageTokens <= stop; at += kPageTokens) weigh_page(at, [](F32 a, int) NS_LAMBDA { return a; });
  // A later position's scale may be a NaN.
  if (at < stop) weigh_page(at, [&](F32 a, int from) NS_LAMBDA { return keep_first(a, stop - from, 0.f); });
  totals[1] = reduce_sum(sum);
  return reduce_max(largest);
}

// V vectors of each query's output, from dimension d on.
template <int Q, int V>
__attribute__((noinline)) void sum_codes(Span& span, const int16_t* weights, const WordScale* scales, int d,
                                         float* states) {
  const size_t dim = span.cache.value_dim, stop = span.seen.stop;
  WordDot sums[Q][V];
  NS_UNROLL for (int q = 0; q < Q; ++q) {
    NS_UNROLL for (int v = 0; v < V; ++v) sums[q][v].start(scales[q].correction);
  }
  NextSpan next = span.next;
  for (size_t at = span.seen.first; at < stop;) {
    const uint8_t* codes = span.values<RotatedHead>(at) + 4 * d;
    const size_t end = at + kPageTokens < stop ? at + kPageTokens : stop;
    do {
      NS_UNROLL for (int v = 0; v < V; ++v) {
        next.fetch();
        add_tile(sums, v, codes + v * kCacheLine, reinterpret_cast<const uint8_t*>(weights + at),
                 kSpanTokens * sizeof(int16_t));
      }
      codes += 4 * dim;
    } while ((at += 4) < end);
  }
  span.next = next;
  NS_UNROLL for (int q = 0; q < Q; ++q) {
    float* const out = states + q * (dim + kStateExtra) + d;
    NS_UNROLL for (int v = 0; v < V; ++v)
        store(out + v * kLanes, to_float(sums[q][v].total()) * splat(scales[q].scale));
  }
}

inline void attend_span_int8(const HeadCache& cache, int number, const Queries& queries, float* states) {
  Span span(cache, number, queries, ceil_div(kCacheLine, ceil_div(queries.count, kWordTileQueries)));
  const int dim = cache.value_dim, state_floats = dim + kStateExtra;
  alignas(kCacheLine) float scores[kWordTileQueries][kSpanTokens];
  alignas(kCacheLine) int16_t weights[kWordTileQueries][kSpanTokens];
  for (int done = 0, count; done < queries.count; done += count, states += count * state_floats) {
    count = tile_height(queries.count - done, kWordTileQueries);
    const Queries tile = {queries.values + done * cache.key_dim, queries.key_ranges + done, count, queries.softcap,
                          queries.reach};
    span.seen = Positions(span.start, tile.key_ranges, count);
    with_constant<1, kWordTileQueries>(
        count, [&](auto height) NS_LAMBDA { score_codes<decltype(height)::value>(span, tile.values, scores[0]); });
    // Each pass ends in a long wait for a reduction, which the next query's pass fills.
    int stops[kWordTileQueries];
    float largest[kWordTileQueries];
    WordScale scales[kWordTileQueries];
    for (int q = 0; q < count; ++q) {
      stops[q] = span.stop_of(tile.key_ranges[q]);
      states[q * state_floats + dim] = adjust_scores(span, tile, q, scores[q]);
    }
    for (int q = 0; q < count; ++q)
      largest[q] = weigh_codes(span, scores[q], stops[q], states + q * state_floats + dim);
    for (int q = 0, first = span.seen.first; q < count; ++q) {
      int at = ceil_div(stops[q], kPageTokens) * kPageTokens;
      scales[q] = round_to_words(scores[q] + first, at - first, largest[q], kLargestWord, weights[q] + first);
      for (; at < span.seen.stop; at += kLanes) WordDot::store_words(weights[q] + at, splat_int(0));
    }
    with_constant<1, kWordTileQueries>(count, [&](auto height) NS_LAMBDA {
      constexpr int Q = decltype(height)::value, V = tile_vectors(kWordAccumulators, Q);
      int d = 0;
      for (; d + V * kLanes <= dim; d += V * kLanes) sum_codes<Q, V>(span, weights[0], scales, d, states);
      for (; d < dim; d += kLanes) sum_codes<Q, 1>(span, weights[0], scales, d, states);
    });
  }
}

}  // namespace nspeed::NS_ISA
