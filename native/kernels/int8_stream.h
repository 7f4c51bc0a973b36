// The int8 matmul for one or two tokens, where only the memory's speed counts.
//
// It reads a weight's bytes strictly in order, one panel after another. On a busy machine, that is 10 to 25% faster
// than several panels at once, whose short runs the hardware's prefetchers do not follow.
#pragma once

#include "kernels/int8_tile.h"

namespace nspeed::NS_ISA {

constexpr int kStreamTokens = 2;  // From three on, tiles of several panels save more than the order gains.

// Fetches a panel's worth of bytes into the L2 cache while a panel is read, at a steady rate and in order.
class Stream {
 public:
  Stream(const Weight& w, int step) : codes_at_(w.codes_at) {
    const size_t steps = ceil_div(w.columns, step);
    scale_share_ = (w.codes_at + steps - 1) / steps;
  }

  NS_INLINE void start_panel(const uint8_t* panel) {
    next_ = reinterpret_cast<uintptr_t>(panel) + codes_at_ + kAheadBytes;
  }
  // Once per `step` inputs, for the bytes that lie before the codes.
  NS_INLINE void advance_scales() { advance(scale_share_); }
  NS_INLINE void advance(size_t bytes) {
    for (size_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(reinterpret_cast<void*>(next_ + at), 0, 2);
    next_ += bytes;
  }

 private:
  static constexpr size_t kAheadBytes = 8192;  // Half as far was a tenth slower, and twice as far no faster.
  size_t codes_at_, scale_share_;
  uintptr_t next_;
};

// The integer sums of one group, for each token.
template <class Codes, int T>
NS_INLINE void stream_group(const uint8_t*& codes, const uint8_t* table, const int8_t* inputs, int count,
                            Stream& stream, I32 (&sums)[T]) {
  using Sum = Dot<Codes::kRange>;
  // A fused dot product is slow to give its result, so alternate tiles go to separate sums.
  constexpr int kChains = Sum::kBestRun == 1 ? 2 : 1;
  Sum dots[T][kChains];
  NS_UNROLL for (int t = 0; t < T; ++t) {
    NS_UNROLL for (int c = 0; c < kChains; ++c) dots[t][c].sum = c ? splat_int(0) : sums[t];
  }
  const auto add_units = [&](auto units) NS_LAMBDA {
    constexpr int kTiles = decltype(units)::value * kUnitTiles;
    repeat<kTiles>([&](auto tile) NS_LAMBDA {
      constexpr int kTile = decltype(tile)::value, kStep = kTile / kChains;
      const uint8_t* const unit = codes + kTile / kUnitTiles * Codes::kUnitBytes;
      if constexpr (kTile % kUnitTiles == 0) stream.advance(Codes::kUnitBytes);
      const auto weights = Sum::operand(Codes::template tile<kTile % kUnitTiles>(unit, table));
      NS_UNROLL for (int t = 0; t < T; ++t) {
        dots[t][kTile % kChains].template add<kStep, kStep + 1 == kTiles / kChains>(
            weights, splat_four(inputs + t * kInt8Slab + 4 * kTile));
      }
    });
    codes += units.value * Codes::kUnitBytes;
    inputs += units.value * kLanes;
  };
  const int8_t* const end = inputs + count;
  if constexpr (Sum::kBestRun > kUnitTiles) {
    while (end - inputs > kLanes) add_units(Constant<2>{});
    if (inputs < end) add_units(Constant<1>{});
  } else {
    do add_units(Constant<1>{});
    while (inputs < end);
  }
  NS_UNROLL for (int t = 0; t < T; ++t) sums[t] =
      kChains == 1 ? dots[t][0].sum : dots[t][0].sum + dots[t][kChains - 1].sum;
}

// Arithmetic bounds a trellis. For groups of a slab or more, this shorter loop makes it 3% faster. Integers gain
// nothing.
template <class Codes, int T>
__attribute__((noinline)) void stream_slabs(const Weight& w, Panels panels, const Operand& x, int token, float* out) {
  const int columns = ceil_div(w.columns, kLanes) * kLanes, centre = Dot<Codes::kRange>::kBias - code_bias(w);
  const size_t rows = x.rows, scale_bytes = kLanes * number_bytes(w.number);
  Stream stream(w, kInt8Slab);
  for (int p = 0; p < panels.count; ++p) {
    const uint8_t* const panel = panel_data(w, panels.first + p);
    const uint8_t* codes = panel + w.codes_at;
    const int8_t* inputs = static_cast<const int8_t*>(x.values) + token * kInt8Slab;
    const GroupStats* stats = x.stats + token;
    F32 y[T];
    NS_UNROLL for (int t = 0; t < T; ++t) y[t] = splat(0.f);
    stream.start_panel(panel);
    for (int k = 0; k < columns; k += kInt8Slab, inputs += rows * kInt8Slab, stats += rows) {
      stream.advance_scales();
      I32 sums[T];
      NS_UNROLL for (int t = 0; t < T; ++t) sums[t] = splat_int(stats[t].sum * centre);
      stream_group<Codes>(codes, w.byte_table, inputs, lesser(kInt8Slab, columns - k), stream, sums);
      const F32 scale = load_numbers(w.number, panel + (k >> w.group_shift) * scale_bytes);
      NS_UNROLL for (int t = 0; t < T; ++t) y[t] =
          add_group<false>(y[t], sums[t], splat(stats[t].scale), scale, scale, scale);
    }
    NS_UNROLL for (int t = 0; t < T; ++t) store(out + t * kBlockRows + p * kLanes, y[t]);
  }
}

template <class Codes, int T>
__attribute__((noinline)) void int8_stream(const Weight& w, Panels panels, const Operand& x, int token, float* out) {
  if constexpr (Codes::kIsTrellis) {
    if (x.group == kInt8Slab) return stream_slabs<Codes, T>(w, panels, x, token, out);
  }
  const unsigned columns = ceil_div(w.columns, kLanes) * kLanes, group = x.group;
  const int centre = Dot<Codes::kRange>::kBias - code_bias(w);
  const bool has_offset = w.offset != Offset::kNone;
  const size_t rows = x.rows;
  const int8_t* const values = static_cast<const int8_t*>(x.values) + token * kInt8Slab;
  Stream stream(w, kSuperGroup);
  for (int p = 0; p < panels.count; ++p) {
    const uint8_t* const panel = panel_data(w, panels.first + p);
    const uint8_t* codes = panel + w.codes_at;
    const GroupStats* stats = x.stats + token;
    F32 y[T];
    NS_UNROLL for (int t = 0; t < T; ++t) y[t] = splat(0.f);
    stream.start_panel(panel);
    for (unsigned start = 0; start < columns; start += kSuperGroup) {
      const unsigned stop = lesser(start + kSuperGroup, columns);
      PanelScales groups;
      stream.advance_scales();
      expand_scales(w, panel, start, stop, group, groups);
      for (unsigned k = start, run = 0; k < stop; k += group, ++run, stats += rows) {
        I32 sums[T];
        NS_UNROLL for (int t = 0; t < T; ++t) sums[t] = splat_int(stats[t].sum * centre);
        const int8_t* const inputs = values + k / kInt8Slab * rows * kInt8Slab + k % kInt8Slab;
        stream_group<Codes>(codes, w.byte_table, inputs, lesser(group, stop - k), stream, sums);
        const F32 scale = load(groups.scales[run]);
        NS_UNROLL for (int t = 0; t < T; ++t) {
          const F32 token_scale = splat(stats[t].scale);
          y[t] = has_offset ? add_group<true>(y[t], sums[t], token_scale, splat(stats[t].total), scale,
                                              load(groups.offsets[run]))
                            : add_group<false>(y[t], sums[t], token_scale, scale, scale, scale);
        }
      }
    }
    NS_UNROLL for (int t = 0; t < T; ++t) store(out + t * kBlockRows + p * kLanes, y[t]);
  }
}

}  // namespace nspeed::NS_ISA
