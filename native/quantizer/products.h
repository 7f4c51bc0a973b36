// Products of float matrices in int8, for the Hessian and for GPTQ's feedback between blocks.
//
// Each column of a block is scaled by its norm, so by the Cauchy-Schwarz inequality no sum can overflow 16 bits. The
// rounding noise has about 0.04% of the variance of Gaussian values.
#pragma once

#include "quantizer/api.h"
#include "quantizer/bounded_dot.h"

namespace nspeed::NS_ISA {

// Rounding adds at most sqrt(kDepth / 2) / 2 to the norm of a half, and the square of that sum is below 2^15.
constexpr float kHalfNorm = 175;

NS_INLINE F32 nearest_whole(F32 a) { return a + splat(kRoundingShift) - splat(kRoundingShift); }

// 1 / a, or 0 if that would not be finite.
NS_INLINE F32 inverse_or_zero(F32 a) { return if_less(abs(a), splat(0x1p-126f), splat(0.f), splat(1.f) / a); }

NS_INLINE F32 square_root(F32 a) {
  float lanes[kLanes];
  store(lanes, a);
  for (float& lane : lanes) lane = sqrtf(lane);
  return load(lanes);
}

inline void round_block(const float* x, ptrdiff_t stride, int count, ByteBlock& block) {
  const F32 zero = splat(0.f);
  F32 units[kDepth], largest = zero;
  for (int k = 0; k < kDepth; ++k) {
    units[k] = k < count ? load(x + k * stride) : zero;
    largest = max(abs(units[k]), largest);
  }
  // In units of the largest, the squares neither overflow nor vanish.
  const F32 to_units = inverse_or_zero(largest);
  F32 squares[2] = {zero, zero};
  for (int k = 0; k < kDepth; k += 4) {
    NS_UNROLL for (int i = 0; i < 4; ++i) {
      units[k + i] = units[k + i] * to_units;
      squares[i / 2] = squares[i / 2] + units[k + i] * units[k + i];
    }
  }
  const F32 to_steps = min(splat(kHalfNorm) / square_root(max(squares[0], squares[1])), splat(kBoundedValue));
  F32 sums[2] = {zero, zero}, overlap = zero;
  for (int k = 0; k < kDepth; k += 4) {
    I32 word = splat_int(0);
    NS_UNROLL for (int i = 0; i < 4; ++i) {
      const F32 shifted = units[k + i] * to_steps + splat(kRoundingShift), code = shifted - splat(kRoundingShift);
      word = word | (as_int(shifted) & splat_int(255)) << 8 * i;
      sums[i / 2] = sums[i / 2] + code;
      overlap = overlap + code * units[k + i];
    }
    store(block.codes[k / 4], word);
  }
  // This scale leaves the error orthogonal to the column. Otherwise a constant one would come out too large or small.
  store(block.scales, (squares[0] + squares[1]) * inverse_or_zero(overlap) * largest);
  store(block.starts, BoundedDot::start(round_to_int(sums[0]), round_to_int(sums[1])));
}

struct BiasedBlock {
  alignas(kCacheLine) uint8_t codes[kDepth * kLanes];
};

// Columns [first, first + T) of `a`, times P blocks.
template <int T, int P>
__attribute__((noinline)) void product_tile(const ByteBlock& a, int first, const ByteBlock* b,
                                            const BiasedBlock* biased, Strips out) {
  BoundedDot dots[T][P];
  NS_UNROLL for (int t = 0; t < T; ++t) { NS_UNROLL for (int p = 0; p < P; ++p) dots[t][p].begin(a.starts[first + t]); }
  const int8_t* const fours = a.codes[0][first];
  _Pragma("GCC unroll 4") for (int at = 0; at < kDepth * kLanes; at += kCacheLine) {
    BoundedDot::Operand operands[P];
    NS_UNROLL for (int p = 0; p < P; ++p) operands[p] = BoundedDot::operand(load_int(biased[p].codes + at));
    NS_UNROLL for (int t = 0; t < T; ++t) {
      uint32_t four;
      memcpy(&four, fours + at + 4 * t, sizeof four);
      NS_UNROLL for (int p = 0; p < P; ++p) dots[t][p].add(operands[p], splat_int(four));
    }
  }
  float* const sums = opaque(out.data) + first * kLanes;
  NS_UNROLL for (int t = 0; t < T; ++t) {
    NS_UNROLL for (int p = 0; p < P; ++p) {
      float* const sum = sums + p * out.stride + t * kLanes;
      store(sum, fma(to_float(dots[t][p].total()), splat(a.scales[first + t]) * load(b[p].scales), load(sum)));
    }
  }
}

// The panels of `a` from `first` on, times P panels of `b` from `p` on, for one block of the depth.
template <int P>
inline void multiply_panels(const ByteBlocks& a, int first, const ByteBlocks& b, int p, Strips out) {
  BiasedBlock biased[P];
  for (int i = 0; i < P; ++i) {
    memcpy(biased[i].codes, b.first[p + i].codes, sizeof biased[i].codes);
    for (uint8_t& code : biased[i].codes) code ^= 128;
  }
  // The next blocks of both arrive in slices between the tiles, so that their latency hides behind them.
  constexpr int kSlice = P * ceil_div(sizeof(ByteBlock), kDepth / kLanes * kCacheLine) * kCacheLine;
  for (int panel = first; panel < a.panels; ++panel) {
    const Strips sums = {out.data + p * out.stride + panel * kLanes * kLanes, out.stride};
    prefetch_range(a.first, (a.stride + p) * sizeof(ByteBlock) + panel * kSlice, kSlice);
    product_tile<6, P>(a.first[panel], 0, b.first + p, biased, sums);
    prefetch_range(b.first, (b.stride + p) * sizeof(ByteBlock) + panel * kSlice, kSlice);
    product_tile<5, P>(a.first[panel], 6, b.first + p, biased, sums);
    product_tile<5, P>(a.first[panel], 11, b.first + p, biased, sums);
  }
}

inline void multiply_blocks(ByteBlocks a, ByteBlocks b, int depth, bool triangle, Strips out) {
  constexpr int kWide = tile_vectors(kIntAccumulators, 6);
  for (int k = 0; k < depth; ++k) {
    const ByteBlocks left = {a.first + k * a.stride, a.stride, a.panels};
    const ByteBlocks right = {b.first + k * b.stride, b.stride, b.panels};
    int p = 0;
    for (; p + kWide <= b.panels; p += kWide) multiply_panels<kWide>(left, triangle ? p : 0, right, p, out);
    for (; p < b.panels; ++p) multiply_panels<1>(left, triangle ? p : 0, right, p, out);
  }
}

inline void transpose_square(const float* from, ptrdiff_t from_stride, float* to, ptrdiff_t to_stride) {
  F32 square[kLanes];
  for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * from_stride);
  transpose(square);
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
}

inline void add_squares(const float* x, int width, float factor, float* sums) {
  for (int i = 0; i < width; ++i) sums[i] += (x[i] * factor) * (x[i] * factor);
}

}  // namespace nspeed::NS_ISA
