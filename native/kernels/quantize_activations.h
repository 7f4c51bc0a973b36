// int8 activations whose scales come from given ranges, with or without a zero point.
//
// An input is scale * code + offset. The matmul kernels see only the first term, and `add_offsets` adds the second.
#pragma once

#include "kernels/math.h"

namespace nspeed::NS_ISA {

inline void find_ranges(const float* x, int width, int block, Range* ranges) {
  for (int start = 0; start < width; start += block) {
    const int stop = lesser(start + block, width);
    F32 low = splat(0.f), high = splat(0.f);
    for (int i = start; i < stop; i += kLanes) {
      const F32 values = load_some(x + i, stop - i);
      low = min(values, low);
      high = max(values, high);
    }
    *ranges++ = {-reduce_max(splat(0.f) - low), reduce_max(high)};
  }
}

// Codes stay within +-127, as in prepare_int8, so a range with a zero point has 254 steps.
inline void round_within(const float* x, int width, const Range* ranges, const Operand& operand, int row) {
  GroupStats* stats = operand.stats + row;
  for (int first = 0, block = 0; first < width; first += operand.block, ++block) {
    const float low = ranges[block].low, high = ranges[block].high;
    const float scale = operand.offsets ? (high - low) / 254 : (high > -low ? high : -low) / 127;
    const float inverse = scale > 1e-37f ? 1 / scale : 0.f;
    const float zero = operand.offsets ? -low * inverse + kRoundingShift - kRoundingShift - 127 : 0.f;
    if (operand.offsets) operand.offsets[static_cast<size_t>(block) * operand.rows + row] = -zero * scale;
    const int last = lesser(first + operand.block, width);
    for (int start = first; start < last; start += operand.group, stats += operand.rows) {
      const int stop = lesser(start + operand.group, width);
      const size_t slab_row = static_cast<size_t>(start / kInt8Slab) * operand.rows + row;
      int8_t* codes = static_cast<int8_t*>(operand.values) + slab_row * kInt8Slab + start % kInt8Slab;
      F32 sum = splat(0.f);
      for (int i = start; i < stop; i += kLanes, codes += kLanes) {
        const F32 steps = load_some(x + i, stop - i) * splat(inverse) + splat(kRoundingShift) - splat(kRoundingShift);
        const F32 code = keep_first(max(splat(-127.f), min(splat(127.f), steps + splat(zero))), stop - i, 0.f);
        store_i8(codes, round_to_int(code));
        sum = sum + code;
      }
      *stats = group_stats(scale, reduce_sum(sum));
    }
  }
}

inline void add_offsets(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  const size_t blocks = ceil_div(w.columns, x.block);
  const float* sums[kBlockPanels];
  NS_UNROLL for (int p = 0; p < kBlockPanels; ++p) {
    sums[p] = w.rounding.sums + (panels.first + lesser(p, panels.count - 1)) * blocks * kLanes;
  }
  for (int t = first; t < first + count; ++t, out += kBlockRows) {
    F32 y[kBlockPanels];
    NS_UNROLL for (int p = 0; p < kBlockPanels; ++p) y[p] = splat(0.f);
    for (size_t block = 0; block < blocks; ++block) {
      const F32 offset = splat(x.offsets[block * x.rows + t]);
      NS_UNROLL for (int p = 0; p < kBlockPanels; ++p) y[p] = fma(offset, load(sums[p] + block * kLanes), y[p]);
    }
    NS_UNROLL for (int p = 0; p < kBlockPanels; ++p) {
      if (p < panels.count) store(out + p * kLanes, load(out + p * kLanes) + y[p]);
    }
  }
}

}  // namespace nspeed::NS_ISA
