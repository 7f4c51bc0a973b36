// The int8 matmul of one or two tokens and a grid's codes. It reads one panel after another, 32 inputs at a time.
#pragma once

#include "kernels/grid.h"
#include "kernels/int8_stream.h"

namespace nspeed::NS_ISA {

constexpr int kGridTokens = 2;

// Fetches a panel's worth of bytes into the L2 cache while a panel is read, at a steady rate and in order.
class Stream {
 public:
  Stream(const Weight& w, int step) : codes_at_(w.codes_at) {
    const size_t steps = ceil_div(w.columns, step);
    scale_share_ = (w.codes_at + steps - 1) / steps;
  }

  NS_INLINE void start_panel(const uint8_t* panel) {
    next_ = reinterpret_cast<uintptr_t>(panel) + codes_at_ + kFarBytes;
  }
  // Once per `step` inputs, for the bytes that lie before the codes.
  NS_INLINE void advance_scales() { advance(scale_share_); }
  NS_INLINE void advance(size_t bytes) {
    prefetch_codes<true>(nullptr, next_, static_cast<int>(bytes));
    next_ += bytes;
  }

 private:
  size_t codes_at_, scale_share_;
  uintptr_t next_;
};

// Codes with points have groups of `Group` inputs. The others have any larger ones, and add up runs of that many.
template <class Codes, int Group, int T>
__attribute__((noinline)) void grid_stream(const Weight& w, Panels panels, const Operand& x, int token, float* out) {
  using Sum = Dot<Codes::kRange>;
  constexpr int kTiles = Group / 4;
  const unsigned columns = w.columns, group = Codes::kHasPoints ? Group : x.group;
  const int centre = Sum::kBias - w.bias;
  const size_t rows = x.rows;
  const uint32_t* const points = w.grid.points;
  const int8_t* const values = static_cast<const int8_t*>(x.values) + token * kInt8Slab;
  Stream stream(w, kSuperGroup);
  for (int p = 0; p < panels.count; ++p) {
    const uint8_t* const panel = panel_data(w, panels.first + p);
    const uint8_t* codes = panel + w.codes_at;
    const GroupStats* stats = x.stats + token;
    F32 y[T];
    Sum dots[T];
    NS_UNROLL for (int t = 0; t < T; ++t) y[t] = splat(0.f), dots[t].sum = splat_int(0);
    stream.start_panel(panel);
    for (unsigned start = 0; start < columns; start += kSuperGroup) {
      const unsigned stop = lesser(start + kSuperGroup, columns);
      PanelScales groups;
      stream.advance_scales();
      expand_scales(w, panel, start, stop, group, groups);
      const float* scales = groups.scales[0];
      for (unsigned k = start; k < stop; k += kGridInputs, codes += Codes::kBytes) {
        const int8_t* const inputs = values + k / kInt8Slab * rows * kInt8Slab + k % kInt8Slab;
        stream.advance(Codes::kBytes);
        Codes::for_each_tile(codes, points, w.byte_table, [&](auto tile, I32 bytes) NS_LAMBDA {
          constexpr int kTile = decltype(tile)::value, kStep = kTile % kTiles;
          const auto weights = Sum::operand(bytes);
          NS_UNROLL for (int t = 0; t < T; ++t) {
            if (kStep == 0 && (Codes::kHasPoints || (k & (group - 1)) == 0))
              dots[t].sum = splat_int(stats[t].sum * centre);
            dots[t].template add<kStep, kStep + 1 == kTiles>(weights, splat_four(inputs + t * kInt8Slab + 4 * kTile));
          }
          if (kStep + 1 < kTiles || (!Codes::kHasPoints && ((k + kGridInputs) & (group - 1)))) return;
          const F32 scale = load(scales);
          NS_UNROLL for (int t = 0; t < T; ++t) y[t] =
              add_group<false>(y[t], dots[t].sum, splat(stats[t].scale), scale, scale, scale);
          scales += kLanes;
          stats += rows;
        });
      }
    }
    NS_UNROLL for (int t = 0; t < T; ++t) store(out + t * kBlockRows + p * kLanes, y[t]);
  }
}

// Only the groups that ggml's types have with each grid get a kernel. Returns whether the weight has one.
inline bool grid_few_tokens(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  void (*kernel)(const Weight&, Panels, const Operand&, int, float*) = nullptr;
  with_grid(w, [&](auto codes) NS_LAMBDA {
    with_constant<1, kGridTokens>(count, [&](auto tokens) NS_LAMBDA {
      using Codes = decltype(codes);
      constexpr int T = decltype(tokens)::value;
      if constexpr (Codes::kIndexBits == 12) {
        if (x.group == kLanes) kernel = grid_stream<Codes, kLanes, T>;
      }
      if constexpr (Codes::kIndexBits != 12 || !Codes::kIsSigned) {
        if (x.group >= kGridInputs) kernel = grid_stream<Codes, kGridInputs, T>;
      }
    });
  });
  if (kernel) kernel(w, panels, x, first, out);
  return kernel;
}

}  // namespace nspeed::NS_ISA
