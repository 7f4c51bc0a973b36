// Where one head's keys and values lie in the paged cache, and how they are stored and read in each type.
#pragma once

#include "kernels/math.h"

namespace nspeed::NS_ISA {

template <CacheType Type>
struct Head {
  static constexpr int kBytes = cached_bytes(Type);
  static constexpr int kScaleBytes = cached_scale_bytes(Type);
  const HeadCache& cache;

  uint8_t* page(unsigned position) const { return cache.block_table[position / kPageTokens] + cache.offset; }
  // Of the tile that holds `position`.
  uint8_t* keys(unsigned position) const {
    return page(position) + position % kPageTokens / kLanes * kLanes * cache.key_dim * kBytes;
  }
  uint8_t* values(unsigned position) const {
    return page(position) + (kPageTokens * cache.key_dim + position % kPageTokens * cache.padded_dim) * kBytes;
  }
  uint8_t* key_scales(unsigned position) const {
    return value_scales(position) - (cache.values_in_keys ? 0 : kPageTokens * kScaleBytes);
  }
  uint8_t* value_scales(unsigned position) const {
    return page(position) + cache.head_bytes - (kPageTokens - position % kPageTokens) * kScaleBytes;
  }

  // Whether a scale may differ from 1.
  static NS_INLINE bool is_scaled(const HeadCache& cache) {
    if constexpr (kScaleBytes == 1) return __atomic_load_n(cache.has_exponents, __ATOMIC_RELAXED);
    return kScaleBytes != 0;
  }

  static NS_INLINE F32 read_scales(const uint8_t* from) {
    return load_numbers(kScaleBytes == 4 ? Number::kF32 : Number::kE8M0, from);
  }

  static NS_INLINE F32 read(const uint8_t* from) {
    if constexpr (Type == CacheType::kInt8) return to_float(load_i8(from));
    if constexpr (Type == CacheType::kE5M2) return load_e5m2(from);
    if constexpr (Type == CacheType::kF16) return load_f16(from);
    return load_numbers(Type == CacheType::kBF16 ? Number::kBF16 : Number::kF32, from);
  }

  // Rounds to the nearest even. The scale has brought `a` into the type's range.
  static NS_INLINE void write(uint8_t* to, F32 a) {
    if constexpr (Type == CacheType::kF32) {
      store(to, as_int(a));
    } else if constexpr (Type == CacheType::kF16) {
      store_f16(reinterpret_cast<uint16_t*>(to), a);
    } else if constexpr (Type == CacheType::kInt8) {
      store_i8(reinterpret_cast<int8_t*>(to), round_to_int(a));
    } else if constexpr (Type == CacheType::kBF16) {
      uint32_t words[kLanes];
      store(words, as_int(round_to(Compute::kBF16, a)));
      for (int i = 0; i < kLanes; ++i) reinterpret_cast<uint16_t*>(to)[i] = words[i] >> 16;
    } else {  // An E5M2 number is the upper byte of a half.
      uint16_t halves[kLanes];
      store_f16(halves, round_to_e5m2(a));
      for (int i = 0; i < kLanes; ++i) to[i] = halves[i] >> 8;
    }
  }
};

template <class Body>
NS_INLINE void with_head(const HeadCache& cache, Body&& body) {
  with_constant<0, static_cast<int>(CacheType::kE5M2)>(static_cast<int>(cache.type), [&](auto type) NS_LAMBDA {
    body(Head<static_cast<CacheType>(decltype(type)::value)>{cache});
  });
}

// The largest magnitude, or NaN if a number is not finite.
inline float extreme(const float* row, int dim) {
  F32 largest = splat(0.f), zero_if_finite = splat(0.f);
  for (int d = 0; d < dim; d += kLanes) {
    const F32 values = load_some(row + d, dim - d);
    largest = max(largest, abs(values));
    zero_if_finite = zero_if_finite + (values - values);
  }
  return reduce_sum(zero_if_finite) == 0 ? reduce_max(largest) : NAN;
}

// Writes the scale that maps the row's extreme to 127, and returns its inverse.
inline F32 choose_scale(const float* row, int dim, float* scale) {
  *scale = extreme(row, dim) / 127;
  return splat(*scale > 1e-37f ? 1 / *scale : 0.f);
}

// Writes the power of two that brings the row into the range of a float with 5 exponent bits, and returns its inverse.
// It is 1 if the row's extreme is a normal number of that type, and otherwise takes the extreme to between 2^14 and
// 2^15.
inline F32 choose_exponent(const float* row, int dim, float limit, uint8_t* scale, bool* has_exponents) {
  F32 sizes = splat(0.f);
  for (int d = 0; d < dim; d += kLanes) sizes = max(abs(load_some(row + d, dim - d)), sizes);
  const float largest = reduce_max(sizes);
  *scale = 127;
  if (largest <= limit && (largest >= 0x1p-14f || largest == 0)) return splat(1.f);
  int32_t bits;
  memcpy(&bits, &largest, sizeof(bits));
  const int exponent = (bits >> 23) - 14;
  *scale = static_cast<uint8_t>(exponent < 1 ? 1 : exponent);
  // Writing it each time would pass its cache line from core to core.
  if (!__atomic_load_n(has_exponents, __ATOMIC_RELAXED)) __atomic_store_n(has_exponents, true, __ATOMIC_RELAXED);
  return as_float(splat_int((254u - *scale) << 23));
}

// Writes the row's scale, if the type has one, and returns what to multiply the row by.
template <CacheType Type>
NS_INLINE F32 scale_row(const Head<Type>& head, const float* row, int dim, uint8_t* scale) {
  if constexpr (Type == CacheType::kInt8) return choose_scale(row, dim, reinterpret_cast<float*>(scale));
  if constexpr (Head<Type>::kScaleBytes == 1) {
    const float limit = Type == CacheType::kF16 ? kLargestHalf : kLargestE5M2;
    return choose_exponent(row, dim, limit, scale, head.cache.has_exponents);
  }
  return splat(1.f);
}

template <CacheType Type>
inline void cache_store_as(Head<Type> head, int position, const float* key, const float* value) {
  constexpr int kBytes = Head<Type>::kBytes;
  const int dim = head.cache.key_dim, value_dim = head.cache.value_dim;
  uint8_t* const keys = head.keys(position) + position % kLanes * kBytes;
  const F32 key_factor = scale_row(head, key, dim, head.key_scales(position));
  for (int d = 0; d < dim; d += kLanes) {
    alignas(kCacheLine) uint8_t converted[kLanes * kBytes];
    head.write(converted, load_some(key + d, dim - d) * key_factor);
    for (int i = 0; i < lesser(kLanes, dim - d); ++i) {
      memcpy(keys + (d + i) * kLanes * kBytes, converted + i * kBytes, kBytes);
    }
  }
  if (head.cache.values_in_keys) return;
  uint8_t* const values = head.values(position);
  const F32 value_factor = scale_row(head, value, value_dim, head.value_scales(position));
  for (int d = 0; d < value_dim; d += kLanes) {
    head.write(values + d * kBytes, load_some(value + d, value_dim - d) * value_factor);
  }
}

inline void cache_store(const HeadCache& cache, int position, const float* key, const float* value) {
  with_head(cache, [&](auto head) NS_LAMBDA { cache_store_as(head, position, key, value); });
}

}  // namespace nspeed::NS_ISA
