// The int8 matmul of a few tokens, which multiplies the codes as they stream in from memory.
//
// It reads a weight's bytes in order, one panel after another, or as two such streams. On a busy machine, that is 10 to
// 25% faster than four panels at once, whose short runs the hardware's prefetchers do not follow.
#pragma once

#include "kernels/int8_tile.h"

namespace nspeed::NS_ISA {

// How many panels a tile reads at once.
template <class Codes>
constexpr int streams(int tokens) {
  if (kHasFusedDot) return !kKeepsBytes && tokens > 2 ? 2 : 1;
  // On Zen 3 a core reads two streams a fifth faster than one, if the arithmetic keeps up.
  return tokens == 1 && Codes::kIsQuick ? 2 : 1;
}

template <class Codes>
NS_INLINE Int8Tile stream_tile(int tokens) {
  Int8Tile tile;
  with_constant<1, kStreamTokens>(tokens, [&](auto count) NS_LAMBDA {
    constexpr int T = decltype(count)::value, P = streams<Codes>(T);
    tile = {int8_tile<Codes, T, P>, P};
  });
  return tile;
}

// The kernels for the first tokens, for any further whole tiles, and for the rest.
struct StreamTiles {
  Int8Tile first, whole, rest;
};

constexpr int kFarBytes = 8192;    // Half as far was a tenth slower, and twice as far no faster.
constexpr int kNearBytes = 2048;   // Into the L1 cache. With AVX2, two streams share it.
constexpr int kKeptInputs = 1024;  // Their bytes take 16 kB, half of an L1 cache.

// One or two tokens times codes that arithmetic bounds, in whole slabs with f16 scales. With no calls and no choices in
// its loops, it is 7% faster than the tiles.
template <class Codes, int T>
__attribute__((noinline)) void stream_slabs(const Weight& w, Panels panels, const Operand& x, int token, float* out) {
  constexpr int kUnits = kRunUnits<Codes>, kAhead = is_far(T) ? kFarBytes : 3 * kNearBytes / 2;
  const int bias = code_bias(w);
  const size_t rows = x.rows;
  for (int p = 0; p < panels.count; ++p) {
    const uint8_t* const panel = panel_data(w, panels.first + p);
    const uint8_t* codes[1] = {panel + w.codes_at};
    const int8_t* inputs = static_cast<const int8_t*>(x.values) + token * kInt8Slab;
    const GroupStats* stats = x.stats + token;
    prefetch_codes<is_far(T)>(panel, kAhead, static_cast<int>(w.codes_at));
    F32 y[T];
    NS_UNROLL for (int t = 0; t < T; ++t) y[t] = splat(0.f);
    for (int k = 0; k < w.columns; k += kInt8Slab, inputs += rows * kInt8Slab, stats += rows) {
      GroupSums<Codes, T, 1> sums(stats, bias);
      NS_ROLLED for (int i = 0; i < kInt8Slab; i += kUnits * kLanes, codes[0] += kUnits * Codes::kUnitBytes) {
        sums.template add<kUnits>(codes, w.byte_table, kAhead, inputs + i, nullptr);
      }
      const F32 scale = load_f16(panel + (k >> w.group_shift) * kLanes * number_bytes(Number::kF16));
      NS_UNROLL for (int t = 0; t < T; ++t) {
        y[t] = add_group<false>(y[t], sums.total(t, 0), splat(stats[t].scale), scale, scale, scale);
      }
    }
    NS_UNROLL for (int t = 0; t < T; ++t) store(out + t * kBlockRows + p * kLanes, y[t]);
  }
}

__attribute__((noinline)) inline void int8_stream(const Weight& w, Panels panels, const Operand& x, int first,
                                                  int count, float* out, const StreamTiles& tiles) {
  const int columns = ceil_div(w.columns, kLanes) * kLanes, input_bytes = w.unit_bytes / kLanes;
  const int streams = tiles.first.panels, length = ceil_div(panels.count, streams);
  const int distance = is_far(count) ? kFarBytes : kHasFusedDot ? kNearBytes : kNearBytes / streams;
  const int piece = lesser(PanelScales::kRuns * x.group, kKeepsBytes && count >= kStreamTokens ? kKeptInputs : columns);
  // The bytes before a panel's codes are fetched in equal shares, one for each piece.
  const int share = ceil_div(static_cast<int>(w.codes_at), ceil_div(columns, piece));
  const size_t jump = (panels.count - length) * w.panel_bytes;
  alignas(kCacheLine) uint8_t kept[kKeptInputs * kLanes];
  Int8Block block(w, streams);
  block.spacing = length * kLanes;
  block.kept = kept;
  clear_sums(out, count);
  for (int at = 0; at < length; ++at, out += kLanes) {
    int ahead = distance;
    for (block.start = 0; block.start < columns; block.start = block.stop, ahead += share) {
      block.stop = lesser(block.start + piece, columns);
      // Near a stream's end, the prefetches carry on into the same stream of the next call.
      const int turn = at + 1 < length ? columns : columns - (ahead + share) / input_bytes;
      block.lookahead.aim(ahead + share, turn, jump);
      for (int p = 0; p < streams; ++p) {
        // If the panels are odd, the last is read twice.
        const uint8_t* const panel = panel_data(w, panels.first + lesser(at + p * length, panels.count - 1));
        block.codes[p] = panel + w.codes_at + block.start * input_bytes;
        prefetch_codes<kHasFusedDot>(block.codes[p], block.lookahead.codes(block.start) - share, share);
        expand_scales(w, panel, block.start, block.stop, x.group, block.groups[p]);
      }
      tiles.first.add(block, 0, x, first, out);
      if (kKeepsBytes) block.codes[0] = kept;
      for (int t = kStreamTokens; t < count; t += kStreamTokens) {
        const Int8Tile& tile = t + kStreamTokens <= count ? tiles.whole : tiles.rest;
        for (int p = 0; p < streams; p += tile.panels) tile.add(block, p, x, first + t, out + t * kBlockRows);
      }
    }
  }
}

}  // namespace nspeed::NS_ISA
