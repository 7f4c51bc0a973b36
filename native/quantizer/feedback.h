// Strips of weights, and GPTQ's error feedback within a block of inputs, which is in floats.
#pragma once

#include "kernels/support.h"
#include "quantizer/api.h"

namespace nspeed::NS_ISA {

inline void fill_strip(const float* const* rows, const int32_t* places, int width, float* strip) {
  for (int k = 0; k < width; k += kLanes) {
    F32 square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = rows[i] ? load_some(rows[i] + k, width - k) : splat(0.f);
    transpose(square);
    for (int i = 0; i < lesser(kLanes, width - k); ++i) store(strip + places[k + i] * kLanes, square[i]);
  }
}

inline void empty_strip(const uint8_t* strip, const int32_t* places, int width, uint8_t* const* rows) {
  for (int k = 0; k < width; k += kLanes) {
    const int count = lesser(kLanes, width - k);
    F32 square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = as_float(load_i8(strip + places[k + lesser(i, count - 1)] * kLanes));
    transpose(square);
    for (int i = 0; i < kLanes; ++i) {
      int8_t codes[kLanes];
      store_i8(codes, as_int(square[i]));
      if (rows[i]) count == kLanes ? memcpy(rows[i] + k, codes, kLanes) : memcpy(rows[i] + k, codes, count);
    }
  }
}

inline void feed(const float* lower, const float* errors, int count, float* out) {
  constexpr int kTile = kFloatAccumulators >= kRun ? kRun : kRun / 2;
  for (int first = 0; first < kRun; first += kTile, lower += kTile * kDepth, out += kTile * kLanes) {
    F32 sums[kTile];
    NS_UNROLL for (int i = 0; i < kTile; ++i) sums[i] = load(out + i * kLanes);
    for (int j = 0; j < count; ++j) {
      const F32 error = load(errors + j * kLanes);
      NS_UNROLL for (int i = 0; i < kTile; ++i) sums[i] = fma(splat(lower[i * kDepth + j]), error, sums[i]);
    }
    NS_UNROLL for (int i = 0; i < kTile; ++i) store(out + i * kLanes, sums[i]);
  }
}

NS_INLINE F32 add_terms(F32 sum, const float* factors, const float* strip, int count) {
  for (int j = 0; j < count; ++j) sum = fma(splat(factors[j]), load(strip + j * kLanes), sum);
  return sum;
}

inline void gather(const float* lower, int count, Strips errors, Strips feedback, int strips, float* wanted) {
  for (int s = 0; s < strips; ++s) {
    const float* const strip = errors.data + s * errors.stride;
    const F32 sum = add_terms(load(feedback.data + s * feedback.stride), lower, strip, count);
    store(wanted + s * kLanes, sum + load(strip + count * kLanes));
  }
}

// Forward substitution. `moves` holds their negatives, so that `feed` subtracts.
inline void solve(const float* lower, const float* feedback, const float* weights, int count, float* moves,
                  float* targets) {
  for (int run = 0; run < count; run += kRun) {
    float* const recent = moves + run * kLanes;
    memcpy(recent, feedback + run * kLanes, sizeof(float) * kRun * kLanes);
    feed(lower + run * kDepth, moves, run, recent);
    for (int i = 0; i < lesser(kRun, count - run); ++i) {
      const F32 move = add_terms(load(recent + i * kLanes), lower + (run + i) * kDepth + run, recent, i);
      store(recent + i * kLanes, splat(0.f) - move);
      store(targets + (run + i) * kLanes, load(weights + (run + i) * kLanes) + move);
    }
  }
}

}  // namespace nspeed::NS_ISA
