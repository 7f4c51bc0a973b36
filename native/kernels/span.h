// One span of positions of one head: where it lies in the paged cache, and what to prefetch while it is read.
#pragma once

#include "kernels/support.h"

namespace nspeed::NS_ISA {

constexpr int kSpanPages = kSpanTokens / kPageTokens;

// The positions of the span from `start` on that some queries see, counted from `start`. They begin with a page.
// A position keeps its lane, and a masked one adds an exact zero, so sums do not depend on which queries go together.
struct Positions {
  Positions(int start, const KeyRange* key_ranges, int queries)
      : first(key_ranges->first > start ? (key_ranges->first - start) / kPageTokens * kPageTokens : 0),
        stop(lesser(kSpanTokens, key_ranges[queries - 1].stop - start)) {}
  int first, stop;
};

// A head's share of a page is too short for the hardware to notice as a stream. So while a span is read, the next one
// is fetched into the L2 cache, or at the end the next head's first. Taking a line of each page in turn keeps more of
// the memory's banks busy: on Zen 3, it reads 1.6 times as fast as page after page.
struct NextSpan {
  NS_INLINE void fetch() {
    __builtin_prefetch(reinterpret_cast<void*>(*page + offset), 0, 2);
    if (++page == end) page = first, offset += step;
  }
  const uintptr_t *first, *end, *page;
  size_t offset, step;
};

struct Span {
  // All tiles of queries together call `next.fetch` once for each `step` bytes of the span.
  Span(const HeadCache& cache, int number, const Queries& queries, int step)
      : cache(cache), start(number * kSpanTokens), seen(start, queries.key_ranges, queries.count) {
    value_scales_at = cache.head_bytes - kPageTokens * cached_scale_bytes(cache.type);
    key_scales_at = value_scales_at - (cache.values_in_keys ? 0 : kPageTokens * cached_scale_bytes(cache.type));
    const int first = queries.key_ranges->first / kPageTokens;
    const int end = ceil_div(queries.key_ranges[queries.count - 1].stop, kPageTokens);
    const int begin = seen.first / kPageTokens, stop = ceil_div(seen.stop, kPageTokens);
    for (int i = begin; i < stop; ++i) {
      const int page = start / kPageTokens + i, later = page + lesser(kSpanPages, end - first);
      const bool wraps = later >= end;
      pages[i] = cache.block_table[page] + cache.offset;
      ahead[i] = reinterpret_cast<uintptr_t>(cache.block_table[wraps ? later - (end - first) : later]) + cache.offset +
                 (wraps ? cache.head_bytes : 0);
      prefetch_range(reinterpret_cast<void*>(ahead[i]), key_scales_at, cache.head_bytes - key_scales_at);
    }
    next = {ahead + begin, ahead + stop, ahead + begin, 0, static_cast<size_t>(step)};
  }
  Span(const Span&) = delete;

  int stop_of(const KeyRange& key_range) const { return lesser(seen.stop, key_range.stop - start); }

  // These take positions within the span, and a `Head` for the type. Keys and scales come by whole vectors.
  template <class Head>
  NS_INLINE const uint8_t* keys(size_t at) const {
    return pages[at / kPageTokens] + at % kPageTokens * cache.key_dim * Head::kBytes;
  }
  template <class Head>
  NS_INLINE const uint8_t* values(size_t at) const {
    return pages[at / kPageTokens] + (kPageTokens * cache.key_dim + at % kPageTokens * cache.padded_dim) * Head::kBytes;
  }
  template <class Head>
  NS_INLINE F32 key_scales(size_t at) const {
    return Head::read_scales(pages[at / kPageTokens] + key_scales_at + at % kPageTokens * Head::kScaleBytes);
  }
  template <class Head>
  NS_INLINE F32 value_scales(size_t at) const {
    return Head::read_scales(pages[at / kPageTokens] + value_scales_at + at % kPageTokens * Head::kScaleBytes);
  }

  const HeadCache& cache;
  int start;
  Positions seen;  // By the tile of queries at hand.
  size_t key_scales_at, value_scales_at;
  const uint8_t* pages[kSpanPages];
  uintptr_t ahead[kSpanPages];
  NextSpan next;
};

// The height of the next tile, so that those of `queries` are about equal.
constexpr int tile_height(int queries, int most) { return ceil_div(queries, ceil_div(queries, most)); }

}  // namespace nspeed::NS_ISA
