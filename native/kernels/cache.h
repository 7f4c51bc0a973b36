// Where one head's keys and values lie in the paged cache, and how they are stored and read in each type.
#pragma once

#include "kernels/math.h"

namespace nspeed::NS_ISA {

template <CacheType Type>
struct Head {
  static constexpr int kBytes = cached_bytes(Type);
  static constexpr bool kScaled = Type == CacheType::kInt8;
  const HeadCache& cache;

  uint8_t* page(unsigned position) const { return cache.pages[position / kPageTokens] + cache.offset; }
  // Of the tile that holds `position`.
  uint8_t* keys(unsigned position) const {
    return page(position) + position % kPageTokens / kLanes * kLanes * cache.key_dim * kBytes;
  }
  uint8_t* values(unsigned position) const {
    return page(position) + (kPageTokens * cache.key_dim + position % kPageTokens * cache.padded_dim) * kBytes;
  }
  float* key_scales(unsigned position) const {
    uint8_t* const scales = page(position) + kPageTokens * (cache.key_dim + cache.padded_dim) * kBytes;
    return reinterpret_cast<float*>(scales) + position % kPageTokens;
  }
  float* value_scales(unsigned position) const { return key_scales(position) + kPageTokens; }

  static NS_INLINE F32 read(const uint8_t* from) {
    if constexpr (Type == CacheType::kInt8) return to_float(load_i8(from));
    if constexpr (Type == CacheType::kE5M2) return load_e5m2(from);
    if constexpr (Type == CacheType::kF16) return load_f16(from);
    return load_numbers(Type == CacheType::kBF16 ? Number::kBF16 : Number::kF32, from);
  }

  // Rounds to the nearest even, and saturates.
  static NS_INLINE void write(uint8_t* to, F32 a) {
    if constexpr (Type == CacheType::kF32) {
      store(to, as_int(a));
    } else if constexpr (Type == CacheType::kF16) {
      store_f16(reinterpret_cast<uint16_t*>(to), clamp_to_half(a));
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

// Writes the scale that maps the row's extreme to 127, and returns its inverse. A NaN or infinity stays in the scale.
inline F32 choose_scale(const float* row, int dim, float* scale) {
  F32 largest = splat(0.f), zero_if_finite = splat(0.f);
  for (int d = 0; d < dim; d += kLanes) {
    const F32 values = load_some(row + d, dim - d);
    largest = max(largest, abs(values));
    zero_if_finite = zero_if_finite + (values - values);
  }
  *scale = reduce_max(largest) / 127 + reduce_sum(zero_if_finite);
  return splat(*scale > 1e-37f ? 1 / *scale : 0.f);
}

template <CacheType Type>
inline void cache_store_as(Head<Type> head, int position, const float* key, const float* value) {
  constexpr int kBytes = Head<Type>::kBytes;
  const int dim = head.cache.key_dim, value_dim = head.cache.value_dim;
  uint8_t* const keys = head.keys(position) + position % kLanes * kBytes;
  uint8_t* const values = head.values(position);
  const F32 key_factor = head.kScaled ? choose_scale(key, dim, head.key_scales(position)) : splat(1.f);
  const F32 value_factor = head.kScaled ? choose_scale(value, value_dim, head.value_scales(position)) : splat(1.f);
  for (int d = 0; d < value_dim; d += kLanes) {
    head.write(values + d * kBytes, load_some(value + d, value_dim - d) * value_factor);
  }
  for (int d = 0; d < dim; d += kLanes) {
    alignas(kCacheLine) uint8_t converted[kLanes * kBytes];
    head.write(converted, load_some(key + d, dim - d) * key_factor);
    for (int i = 0; i < lesser(kLanes, dim - d); ++i) {
      memcpy(keys + (d + i) * kLanes * kBytes, converted + i * kBytes, kBytes);
    }
  }
}

inline void cache_store(const HeadCache& cache, int position, const float* key, const float* value) {
  with_head(cache, [&](auto head) NS_LAMBDA { cache_store_as(head, position, key, value); });
}

}  // namespace nspeed::NS_ISA
