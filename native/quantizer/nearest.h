// The nearest code of an integer, a table or fp8, and the search for a group's scale.
//
// Nothing here or in viterbi.h uses an FMA, so every instruction set gives the same bits.
#pragma once

#include "quantizer/products.h"

namespace nspeed::NS_ISA {

// As `_stored_scales` in nspeed/quantize/scales.py: where the type is coarse, they round up.
NS_INLINE F32 stored_scales(const Codebook& book, F32 wanted) {
  F32 size = min(abs(wanted), splat(book.largest_scale));
  if (book.scale == Number::kE8M0) {
    size = as_float((as_int(max(size, splat(0x1p-126f))) + splat_int(0x7fffff)) & splat_int(0xff800000));
  } else if (book.scale == Number::kBF16) {
    size = as_float((as_int(size) + splat_int(0x7fff) + (as_int(size) >> 16 & splat_int(1))) & splat_int(0xffff0000));
  } else if (book.scale == Number::kF16) {
    const F32 steps = size * splat(0x1p24f), whole = nearest_whole(steps);
    const F32 subnormal = if_less(whole, steps, whole + splat(1.f), whole) * splat(0x1p-24f);
    uint16_t halves[kLanes];
    store_f16(halves, if_less(size, splat(0x1p-14f), subnormal, size));
    size = load_f16(halves);
  }
  return as_float(as_int(size) | (as_int(wanted) & splat_int(0x80000000)));
}

NS_INLINE F32 clamp(F32 a, F32 low, F32 high) { return min(max(a, low), high); }

NS_INLINE F32 nearest_integer(const Codebook& book, F32 steps, F32 zero) {
  return nearest_whole(clamp(steps, splat(0.f) - zero, splat((1 << book.bits) - 1.f) - zero));
}

// The entry of `by_level` for the nearest level.
NS_INLINE F32 at_nearest_level(const Codebook& book, F32 steps, const float* by_level) {
  F32 entry = splat(by_level[0]);
  for (int i = 1; i < book.levels; ++i) entry = if_less(splat(book.borders[i]), steps, splat(by_level[i]), entry);
  return entry;
}

inline void round_column(const Codebook& book, const Column& column, int strips) {
  for (int s = 0; s < strips; ++s) {
    const F32 scale = load(column.scales[s].scale), zero = load(column.scales[s].zero);
    const F32 offset = load(column.scales[s].offset);
    const F32 steps = (load(column.wanted.data + s * column.wanted.stride) - offset) * inverse_or_zero(scale);
    const bool linear = book.map == CodeMap::kLinear;
    const F32 value = linear ? nearest_integer(book, steps, zero) : at_nearest_level(book, steps, book.level_values);
    const F32 code = linear ? value + zero : at_nearest_level(book, steps, book.level_codes);
    const ptrdiff_t at = s * column.weights.stride;
    store_i8(reinterpret_cast<int8_t*>(column.codes + at), shift_signed(round_to_int(code) << 24, 24));
    store(column.weights.data + at, load(column.weights.data + at) - (value * scale + offset));
  }
}

// The sum over a strip of costs[i] * error(strip[i] / scale)^2.
template <class Error>
NS_INLINE F32 squared_steps(const float* strip, const float* costs, int count, F32 scale, Error&& error) {
  const F32 inverse = inverse_or_zero(scale);
  F32 sum = splat(0.f);
  for (int i = 0; i < count; ++i) {
    const F32 steps = error(load(strip + i * kLanes) * inverse);
    sum = sum + steps * steps * splat(costs[i]);
  }
  return sum;
}

// Keeps the scale with the least loss. Losses are relative to `unit`, so that they neither overflow nor vanish.
struct BestScale {
  F32 unit, scale = splat(0.f), zero = splat(0.f), loss = splat(INFINITY);

  NS_INLINE void offer(F32 new_scale, F32 new_zero, F32 squared_steps) {
    const F32 relative = min(abs(new_scale) * inverse_or_zero(unit), splat(1e9f));
    const F32 new_loss = min(squared_steps * relative * relative, splat(1e38f));
    scale = if_less(new_loss, loss, new_scale, scale);
    zero = if_less(new_loss, loss, new_zero, zero);
    loss = min(new_loss, loss);
  }
};

// As `_wanted_scales` in nspeed/quantize/scales.py.
NS_INLINE F32 scale_for_extremes(const Codebook& book, F32 low, F32 high) {
  const F32 depth = abs(low), half = splat(static_cast<float>(book.bias)), top = splat((1 << book.bits) - 1.f);
  if (book.map != CodeMap::kLinear) return max(high, depth) / splat(book.level_values[book.levels - 1]);
  if (book.offset == Offset::kZeroPoint) return high / top + depth / top;
  if (book.scale == Number::kE8M0) return max(high / (half - splat(1.f)), depth / half);
  return if_less(depth, high, high, low) / (splat(0.f) - half);
}

// Tries to clip the extremes by more and more.
inline BestScale search_clipping(const Codebook& book, const ScaleSearch& search, const float* strip,
                                 const float* costs, int count, F32 low, F32 high) {
  const F32 widest = scale_for_extremes(book, low, high);
  BestScale best = {abs(widest)};
  for (int i = 0; i < search.tries; ++i) {
    const F32 ratio = splat(i ? 1 - (1 - search.least_ratio) * i / (search.tries - 1) : 1);
    const F32 scale = stored_scales(book, widest * ratio);
    F32 zero = splat(static_cast<float>(book.bias)), loss = splat(0.f);
    if (book.offset == Offset::kZeroPoint) {
      zero = nearest_integer(book, abs(low) * ratio * inverse_or_zero(scale), splat(0.f));
    }
    if (search.tries > 1 && book.map == CodeMap::kLinear) {
      loss = squared_steps(strip, costs, count, scale,
                           [&](F32 steps) NS_LAMBDA { return steps - nearest_integer(book, steps, zero); });
    } else if (search.tries > 1) {
      loss = squared_steps(strip, costs, count, scale, [&](F32 steps) NS_LAMBDA {
        return steps - at_nearest_level(book, steps, book.level_values);
      });
    }
    best.offer(scale, zero, loss);
  }
  return best;
}

// A trellis has no nearest code for one weight. So its loss is estimated: a fixed error for each, plus what is clipped.
// The scales to try run from the one that clips nothing down to below the one for the group's RMS.
inline BestScale search_trellis(const Codebook& book, const ScaleSearch& search, const float* strip, const float* costs,
                                int count, float widening, F32 largest) {
  float all_costs = 0;
  for (int i = 0; i < count; ++i) all_costs += costs[i];
  const F32 squares = squared_steps(strip, costs, count, largest, [](F32 steps) NS_LAMBDA { return steps; });
  const float spread = 1 / sqrtf(fmaxf(1 - widening * search.error / (search.rms * search.rms), 0.5f));
  const F32 usual = square_root(squares / splat(all_costs)) * splat(spread / search.rms) * largest;
  const F32 most = largest * splat(spread / search.reach), least = min(usual, most) * splat(search.least_ratio);
  BestScale best = {most};
  for (int i = 0; i < search.tries; ++i) {
    const float share = i ? static_cast<float>(i) / (search.tries - 1) : 0;
    const F32 scale = stored_scales(book, most + (least - most) * splat(share));
    const F32 clipped = squared_steps(strip, costs, count, scale, [&](F32 steps) NS_LAMBDA {
      return max(abs(steps) * splat(spread) - splat(search.reach), splat(0.f));
    });
    best.offer(scale, splat(0.f), clipped + splat(all_costs * search.error));
  }
  return best;
}

inline void find_scales(const Codebook& book, const ScaleSearch& search, const float* strip, const float* costs,
                        int count, float widening, LaneScales& found) {
  F32 low = splat(0.f), high = low;
  for (int i = 0; i < count; ++i) {
    low = min(load(strip + i * kLanes), low);
    high = max(load(strip + i * kLanes), high);
  }
  const BestScale best = book.map == CodeMap::kTrellis
                             ? search_trellis(book, search, strip, costs, count, widening, max(high, abs(low)))
                             : search_clipping(book, search, strip, costs, count, low, high);
  store(found.scale, best.scale);
  store(found.zero, best.zero);
  store(found.offset, splat(0.f));
}

}  // namespace nspeed::NS_ISA
