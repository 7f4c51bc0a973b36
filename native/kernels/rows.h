// Kernels that work on one token's row at a time.
#pragma once

#include "kernels/headroom.h"
#include "kernels/math.h"

namespace nspeed::NS_ISA {

inline void normalize(const Norm& norm, const float* x, int width, float* out) {
  F32 mean = splat(0.f), squares = splat(0.f);
  if (norm.center) {
    for (int i = 0; i < width; i += kLanes) mean = mean + load_some(x + i, width - i);
    mean = splat(reduce_sum(mean) / static_cast<float>(width));
  }
  for (int i = 0; i < width; i += kLanes) {
    const F32 deviation = keep_first(load_some(x + i, width - i) - mean, width - i, 0.f);
    squares = fma(deviation, deviation, squares);
  }
  const F32 scale = splat(1.f / sqrtf(reduce_sum(squares) / static_cast<float>(width) + norm.eps));
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    F32 y = (load_some(x + i, left) - mean) * scale * load_some(norm.weight + i, left);
    if (norm.bias) y = y + load_some(norm.bias + i, left);
    store_some(out + i, y, left);
  }
}

constexpr int kAheadRows = 8;

inline void combine(const Combine& operands, int rows, int width) {
  const Combine c = operands;  // A copy, which the stores cannot alias.
  const auto vector = [&](int row, int i, int count) NS_LAMBDA {
    const auto read = [&](Rows from) NS_LAMBDA { return load_some(from.data + row * from.stride + i, count); };
    F32 y = read(c.x);
    if (c.bias.data) y = y + read(c.bias);
    y = activate(c.activation, c.limit, y) * splat(c.scale);
    if (c.factor.data) y = y * read(c.factor);
    if (c.addend.data) y = y + read(c.addend);
    store_some(c.out.data + row * c.out.stride + i, y, count);
  };
  const int whole = width / kLanes * kLanes;
  for (int row = 0; row < rows; ++row) {
    // A block's rows lie far apart in their buffers, which the hardware does not foresee.
    if (row + kAheadRows < rows) {
      prefetch_range(c.out.data + (row + kAheadRows) * c.out.stride, 0, width * sizeof(float));
      if (c.addend.data) prefetch_range(c.addend.data + (row + kAheadRows) * c.addend.stride, 0, width * sizeof(float));
    }
    for (int i = 0; i < whole; i += kLanes) vector(row, i, kLanes);
  }
  for (int row = 0; row < rows && whole < width; ++row) vector(row, whole, width - whole);
}

// Without FMAs, the compiler's vector loop and its scalar tail round alike.
template <bool Interleaved>
inline void rotate_pairs(int pairs, const float* __restrict angles, float* __restrict head) {
  for (int i = 0; i < pairs; ++i) {
    const int first = Interleaved ? 2 * i : i, second = Interleaved ? 2 * i + 1 : i + pairs;
    const float a = head[first], b = head[second], cosine = angles[i], sine = angles[pairs + i];
    head[first] = a * cosine - b * sine;
    head[second] = b * cosine + a * sine;
  }
}

inline void rotate(const Rope& rope, const float* angles, float* head) {
  rope.interleaved ? rotate_pairs<true>(rope.pairs, angles, head) : rotate_pairs<false>(rope.pairs, angles, head);
}

inline void prepare_floats(const float* x, int width, const Operand& operand, int row, float*) {
  for (int i = 0; i < width; i += kLanes) {
    const size_t slab_row = static_cast<size_t>(i / kFloatSlab) * operand.rows + row;
    store(static_cast<float*>(operand.values) + slab_row * kFloatSlab + i % kFloatSlab,
          round_to(operand.compute, load_some(x + i, width - i)));
  }
}

NS_INLINE float group_scale(const float* x, int count, int headroom) {
  F32 largest = splat(0.f);
  for (int i = 0; i < count; i += kLanes) largest = max(largest, abs(load_some(x + i, count - i)));
  const float scale = reduce_max(largest) / 127, least = headroom ? scale_with_headroom(x, count, headroom) : 0;
  return least > scale ? least : scale;
}

NS_INLINE GroupStats round_group(const float* x, int count, float scale, int8_t* codes, float* residual) {
  const F32 inverse = splat(scale > 1e-37f ? 1 / scale : 0.f);
  F32 sum = splat(0.f);
  for (int i = 0; i < count; i += kLanes) {
    const F32 values = load_some(x + i, count - i);
    const I32 rounded = round_to_int(values * inverse);
    store_i8(codes + i, rounded);
    sum = sum + to_float(rounded);
    if (residual) store_some(residual + i, values - to_float(rounded) * splat(scale), count - i);
  }
  return group_stats(scale, reduce_sum(sum));
}

// A scale ends a long chain of reductions and divisions. Those of several groups overlap if they are found together.
constexpr int kGroupsTogether = 8;

// Codes stay within +-127: the AVX2 dot product negates them.
inline void prepare_int8(const float* x, int width, const Operand& given, int row, float* residual) {
  const Operand operand = given;  // A copy, which the stores cannot alias.
  GroupStats* stats = operand.stats + row;
  for (int first = 0; first < width; first += kGroupsTogether * operand.group) {
    const int stop = lesser(first + kGroupsTogether * operand.group, width);
    float scales[kGroupsTogether], *scale = scales;
    for (int start = first; start < stop; start += operand.group) {
      const int count = lesser(operand.group, stop - start);
      // With constants, the loops unroll. These are an embedder's.
      *scale++ = count == kInt8Slab && operand.headroom == 7 ? group_scale(x + start, kInt8Slab, 7)
                                                             : group_scale(x + start, count, operand.headroom);
    }
    scale = scales;
    for (int start = first; start < stop; start += operand.group, stats += operand.rows, ++scale) {
      const size_t slab_row = static_cast<size_t>(start / kInt8Slab) * operand.rows + row;
      int8_t* const codes = static_cast<int8_t*>(operand.values) + slab_row * kInt8Slab + start % kInt8Slab;
      const int count = lesser(operand.group, stop - start);
      *stats = count == kInt8Slab && !residual
                   ? round_group(x + start, kInt8Slab, *scale, codes, nullptr)
                   : round_group(x + start, count, *scale, codes, residual ? residual + start : nullptr);
    }
  }
}

}  // namespace nspeed::NS_ISA
