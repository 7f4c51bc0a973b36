// Elementwise functions. Each lane's result depends on that lane alone.
#pragma once

#include "kernels/support.h"

namespace nspeed::NS_ISA {

NS_INLINE F32 abs(F32 a) { return as_float(as_int(a) & splat_int(0x7fffffff)); }

// Adding this to a float below 2^22 rounds it to the nearest even integer, which lands in the sum's low bits.
constexpr float kRoundingShift = 0x1.8p23f;
constexpr uint32_t kRoundingShiftBits = 0x4b400000;

NS_INLINE I32 round_to_int(F32 a) { return as_int(a + splat(kRoundingShift)) + splat_int(0u - kRoundingShiftBits); }

// Only a NaN or an infinity among the values gives a sum of codes out of range: pass it on through the scale.
NS_INLINE GroupStats group_stats(float scale, float sum) {
  return fabsf(sum) <= 127 * kInt8Slab ? GroupStats{scale, static_cast<int32_t>(sum), scale * sum}
                                       : GroupStats{NAN, 0, NAN};
}

constexpr float kLargestHalf = 65504, kLargestE5M2 = 57344;

// Adding a power of two 21 binades above a number leaves it two bits after the leading one, or fewer if subnormal.
NS_INLINE F32 round_to_e5m2(F32 a) {
  const F32 clamped = max(splat(-kLargestE5M2), min(splat(kLargestE5M2), a));
  const F32 binade = max(as_float(as_int(clamped) & splat_int(0x7f800000)), splat(0x1p-14f));
  const F32 shift = binade * splat(0x1.8p21f);
  return (clamped + shift) - shift;
}

// Rounds an operand to the type that the matmul computes in. Products are taken in f32, so a number that is too large
// for f16 keeps its size, with f16's 11 bits of precision.
NS_INLINE F32 round_to(Compute compute, F32 a) {
  if (compute == Compute::kBF16) {
    const I32 bits = as_int(a);
    return as_float((bits + splat_int(0x7fff) + ((bits >> 16) & splat_int(1))) & splat_int(0xffff0000));
  }
  if (compute == Compute::kF16) {
    uint16_t halves[kLanes];
    store_f16(halves, a);
    const I32 bits = as_int(a);
    const F32 large = as_float((bits + splat_int(0xfff) + ((bits >> 13) & splat_int(1))) & splat_int(0xffffe000));
    return if_less(splat(kLargestHalf), abs(a), large, load_f16(halves));
  }
  return a;
}

// Exactly 0 below e^-60, so that later products do not become subnormal, which is slow on some CPUs.
NS_INLINE F32 exp(F32 x) {
  const F32 lowest = splat(-60.f), clamped = max(lowest, min(splat(88.f), x));
  const F32 shifted = fma(clamped, splat(1.44269504f), splat(kRoundingShift)), n = shifted - splat(kRoundingShift);
  const F32 r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));  // x - n ln 2, in two parts
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  F32 series = splat(1.f / 5040);
  NS_UNROLL for (int i = 0; i < 7; ++i) series = fma(series, r, splat(kTaylor[i]));
  return if_less(x, lowest, splat(0.f), series * as_float((as_int(shifted) + splat_int(127)) << 23));
}

NS_INLINE F32 times_sigmoid(F32 x, F32 gate) { return x / (splat(1.f) + exp(splat(0.f) - gate)); }

// The normal distribution's tail is from Abramowitz and Stegun 7.1.26, within 1e-7.
NS_INLINE F32 gelu(F32 x) {
  const F32 z = abs(x) * splat(0.70710678f), t = splat(1.f) / fma(z, splat(0.3275911f), splat(1.f));
  constexpr float kSeries[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  F32 series = splat(1.061405429f);
  NS_UNROLL for (int i = 0; i < 4; ++i) series = fma(series, t, splat(kSeries[i]));
  const F32 tail = splat(0.5f) * series * t * exp(splat(0.f) - z * z);
  return x * if_less(x, splat(0.f), tail, splat(1.f) - tail);
}

// Near zero the quotient would cancel, and a soft cap multiplies that error, so a series takes over there.
NS_INLINE F32 tanh(F32 x) {
  const F32 one = splat(1.f), square = x * x, decay = exp(abs(x) * splat(-2.f));
  constexpr float kTaylor[] = {-17.f / 315, 2.f / 15, -1.f / 3};
  F32 series = splat(62.f / 2835);
  NS_UNROLL for (int i = 0; i < 3; ++i) series = fma(series, square, splat(kTaylor[i]));
  const F32 far = as_float(as_int((one - decay) / (one + decay)) | (as_int(x) & splat_int(0x80000000)));
  return if_less(splat(0.0625f), square, far, fma(series * square, x, x));
}

NS_INLINE F32 softcap(F32 x, float cap) { return tanh(x / splat(cap)) * splat(cap); }

NS_INLINE F32 activate(Activation kind, float limit, F32 x) {
  switch (kind) {
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:  // (1 + tanh u) / 2 = sigmoid(2u)
      return times_sigmoid(x, x * fma(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case Activation::kQuickGelu:
      return times_sigmoid(x, x * splat(1.702f));
    case Activation::kRelu:
      return max(splat(0.f), x);
    case Activation::kRelu2:
      return max(splat(0.f), x) * x;
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kSigmoid:
      return times_sigmoid(splat(1.f), x);
    case Activation::kTanh:
      return tanh(x);
    case Activation::kSoftcap:
      return softcap(x, limit);
    case Activation::kClamp:
      return max(splat(-limit), min(splat(limit), x));
    default:
      return x;
  }
}

}  // namespace nspeed::NS_ISA
