// The vector layer that this compilation is for, and small tools over it.
#pragma once

#include NS_ISA_HEADER
#include "kernels/api.h"

namespace nspeed::NS_ISA {

constexpr int kCacheLine = 64;

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// How many vectors wide a tile of `tokens` can be, with that many accumulators.
constexpr int tile_vectors(int accumulators, int tokens) {
  return accumulators >= 4 * tokens ? 4 : accumulators >= 2 * tokens ? 2 : 1;
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<i>) for i in [0, Count).
template <int Count, class Body>
NS_INLINE void repeat(Body&& body) {
  if constexpr (Count > 0) {
    repeat<Count - 1>(body);
    body(Constant<Count - 1>{});
  }
}

// Calls body(Constant<n>), for n in [Least, Most].
template <int Least, int Most, class Body>
NS_INLINE void with_constant(int n, Body&& body) {
  if constexpr (Least < Most) {
    if (n < Most) return with_constant<Least, Most - 1>(n, body);
  }
  body(Constant<Most>{});
}

NS_INLINE void prefetch(const void* base, size_t ahead) {
  // Through an integer, as the address may lie past the end of the data. A prefetch never faults.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead));
}

NS_INLINE void prefetch_range(const void* base, size_t ahead, int bytes) {
  for (int at = 0; at < bytes; at += kCacheLine) prefetch(base, ahead + at);
}

// The same pointer, of which the compiler may assume nothing.
template <class T>
NS_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Zeroes out[count][kBlockRows].
NS_INLINE void clear_sums(float* out, int count) {
  for (int i = 0; i < count * kBlockRows; i += kLanes) store(out + i, splat(0.f));
}

NS_INLINE F32 load_numbers(Number number, const void* from) {
  switch (number) {
    case Number::kF16:
      return load_f16(from);
    case Number::kBF16:
      return as_float(load_u16(from) << 16);
    case Number::kE8M0:  // The exponent 0 stands for 2^-127, a subnormal.
      return max(as_float(load_u8(from) << 23), splat(0x1p-127f));
    default:
      return as_float(load_int(from));
  }
}

// Reads min(count, 16) numbers; the other lanes are zero.
NS_INLINE F32 load_some(Number number, const void* from, int count) {
  if (count >= kLanes) return load_numbers(number, from);
  float padded[kLanes] = {};
  memcpy(padded, from, count * number_bytes(number));
  return load_numbers(number, padded);
}

NS_INLINE F32 load_some(const float* from, int count) { return load_some(Number::kF32, from, count); }

NS_INLINE void store_some(float* to, F32 a, int count) {
  if (count >= kLanes) return store(to, a);
  float padded[kLanes];
  store(padded, a);
  memcpy(to, padded, count * sizeof(float));
}

NS_INLINE F32 lane_numbers() {
  static constexpr float kIndex[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndex);
}

// The first `count` lanes of a, and `rest` in the others.
NS_INLINE F32 keep_first(F32 a, int count, float rest) {
  return count >= kLanes ? a : if_less(lane_numbers(), splat(static_cast<float>(count)), a, splat(rest));
}

}  // namespace nspeed::NS_ISA
