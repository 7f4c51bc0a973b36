// The vector layer for AVX2 with FMA and F16C, all but the dot product: each value is two registers. scalar.h says what
// each function does.
#pragma once

#include "isa/x86.h"

namespace nspeed::NS_ISA {

// Of 8 register pairs, one holds weights and one the activations.
constexpr int kFloatAccumulators = 6;

struct F32 {
  __m256 lo, hi;
};
struct I32 {
  __m256i lo, hi;
};

NS_INLINE const void* plus(const void* from, int bytes) { return static_cast<const char*>(from) + bytes; }

NS_INLINE F32 splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
NS_INLINE F32 load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
NS_INLINE F32 load_f16(const void* from) {
  return {_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(plus(from, 16)))};
}
NS_INLINE F32 load_e5m2(const void* from) {
  const __m128i bytes = load_128(from), zero = _mm_setzero_si128();
  return {_mm256_cvtph_ps(_mm_unpacklo_epi8(zero, bytes)), _mm256_cvtph_ps(_mm_unpackhi_epi8(zero, bytes))};
}
NS_INLINE void store(float* to, F32 a) {
  _mm256_storeu_ps(to, a.lo);
  _mm256_storeu_ps(to + 8, a.hi);
}
NS_INLINE void store_f16(uint16_t* to, F32 a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(a.lo, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 8), _mm256_cvtps_ph(a.hi, _MM_FROUND_TO_NEAREST_INT));
}

NS_INLINE F32 operator+(F32 a, F32 b) { return {_mm256_add_ps(a.lo, b.lo), _mm256_add_ps(a.hi, b.hi)}; }
NS_INLINE F32 operator-(F32 a, F32 b) { return {_mm256_sub_ps(a.lo, b.lo), _mm256_sub_ps(a.hi, b.hi)}; }
NS_INLINE F32 operator*(F32 a, F32 b) { return {_mm256_mul_ps(a.lo, b.lo), _mm256_mul_ps(a.hi, b.hi)}; }
NS_INLINE F32 operator/(F32 a, F32 b) { return {_mm256_div_ps(a.lo, b.lo), _mm256_div_ps(a.hi, b.hi)}; }
NS_INLINE F32 fma(F32 a, F32 b, F32 c) {
  return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}
NS_INLINE F32 if_less(F32 a, F32 b, F32 yes, F32 no) {
  return {_mm256_blendv_ps(no.lo, yes.lo, _mm256_cmp_ps(a.lo, b.lo, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.hi, yes.hi, _mm256_cmp_ps(a.hi, b.hi, _CMP_LT_OQ))};
}
NS_INLINE F32 min(F32 a, F32 b) { return {_mm256_min_ps(a.lo, b.lo), _mm256_min_ps(a.hi, b.hi)}; }
NS_INLINE F32 max(F32 a, F32 b) { return {_mm256_max_ps(a.lo, b.lo), _mm256_max_ps(a.hi, b.hi)}; }
NS_INLINE float reduce_sum(F32 a) { return reduce_sum(_mm256_add_ps(a.lo, a.hi)); }
NS_INLINE float reduce_max(F32 a) { return reduce_max(_mm256_max_ps(a.lo, a.hi)); }

template <int Distance>
NS_INLINE F32 swap_lanes(F32 a) {
  if constexpr (Distance == 1) return {_mm256_permute_ps(a.lo, 0xb1), _mm256_permute_ps(a.hi, 0xb1)};
  if constexpr (Distance == 2) return {_mm256_permute_ps(a.lo, 0x4e), _mm256_permute_ps(a.hi, 0x4e)};
  if constexpr (Distance == 4) return {_mm256_permute2f128_ps(a.lo, a.lo, 1), _mm256_permute2f128_ps(a.hi, a.hi, 1)};
  return {a.hi, a.lo};
}

NS_INLINE void transpose(F32 (&rows)[16]) {
  F32 columns[16];
  NS_UNROLL for (int block = 0; block < 4; ++block) {
    const int row = block / 2 * 8, column = block % 2 * 8;
    __m256 a[8], b[8];
    NS_UNROLL for (int i = 0; i < 8; ++i) a[i] = column ? rows[row + i].hi : rows[row + i].lo;
    NS_UNROLL for (int i = 0; i < 8; i += 2) {
      b[i] = _mm256_unpacklo_ps(a[i], a[i + 1]);
      b[i + 1] = _mm256_unpackhi_ps(a[i], a[i + 1]);
    }
    NS_UNROLL for (int i = 0; i < 8; i += 2) {
      const int first = i / 4 * 4 + i / 2 % 2;
      a[i] = _mm256_shuffle_ps(b[first], b[first + 2], 0x44);
      a[i + 1] = _mm256_shuffle_ps(b[first], b[first + 2], 0xee);
    }
    NS_UNROLL for (int i = 0; i < 4; ++i) {
      (row ? columns[column + i].hi : columns[column + i].lo) = _mm256_permute2f128_ps(a[i], a[i + 4], 0x20);
      (row ? columns[column + i + 4].hi : columns[column + i + 4].lo) = _mm256_permute2f128_ps(a[i], a[i + 4], 0x31);
    }
  }
  NS_UNROLL for (int i = 0; i < 16; ++i) rows[i] = columns[i];
}

NS_INLINE I32 splat_int(uint32_t value) {
  const __m256i all = _mm256_set1_epi32(static_cast<int>(value));
  return {all, all};
}
NS_INLINE I32 load_int(const void* from) { return {load_256(from), load_256(plus(from, 32))}; }
NS_INLINE I32 load_u8(const void* from) {
  const __m128i bytes = load_128(from);
  return {_mm256_cvtepu8_epi32(bytes), _mm256_cvtepu8_epi32(_mm_srli_si128(bytes, 8))};
}
NS_INLINE I32 load_i8(const void* from) {
  return {_mm256_cvtepi8_epi32(_mm_loadu_si64(from)), _mm256_cvtepi8_epi32(_mm_loadu_si64(plus(from, 8)))};
}
NS_INLINE I32 load_u16(const void* from) {
  return {_mm256_cvtepu16_epi32(load_128(from)), _mm256_cvtepu16_epi32(load_128(plus(from, 16)))};
}
NS_INLINE I32 load_folded(const void* from) { return {load_256(from), _mm256_srli_epi32(load_256(from), 4)}; }
NS_INLINE void store(void* to, I32 a) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), a.lo);
  _mm256_storeu_si256(static_cast<__m256i*>(to) + 1, a.hi);
}
NS_INLINE void store_i8(int8_t* to, I32 a) {
  const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(a.lo, a.hi), 0xd8);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

NS_INLINE I32 operator+(I32 a, I32 b) { return {_mm256_add_epi32(a.lo, b.lo), _mm256_add_epi32(a.hi, b.hi)}; }
NS_INLINE I32 operator&(I32 a, I32 b) { return {_mm256_and_si256(a.lo, b.lo), _mm256_and_si256(a.hi, b.hi)}; }
NS_INLINE I32 operator|(I32 a, I32 b) { return {_mm256_or_si256(a.lo, b.lo), _mm256_or_si256(a.hi, b.hi)}; }
NS_INLINE I32 operator^(I32 a, I32 b) { return {_mm256_xor_si256(a.lo, b.lo), _mm256_xor_si256(a.hi, b.hi)}; }
NS_INLINE I32 operator<<(I32 a, int bits) { return {_mm256_slli_epi32(a.lo, bits), _mm256_slli_epi32(a.hi, bits)}; }
NS_INLINE I32 operator>>(I32 a, int bits) { return {_mm256_srli_epi32(a.lo, bits), _mm256_srli_epi32(a.hi, bits)}; }
NS_INLINE I32 shift_signed(I32 a, int bits) { return {_mm256_srai_epi32(a.lo, bits), _mm256_srai_epi32(a.hi, bits)}; }

NS_INLINE F32 as_float(I32 a) { return {_mm256_castsi256_ps(a.lo), _mm256_castsi256_ps(a.hi)}; }
NS_INLINE I32 as_int(F32 a) { return {_mm256_castps_si256(a.lo), _mm256_castps_si256(a.hi)}; }
NS_INLINE F32 to_float(I32 a) { return {_mm256_cvtepi32_ps(a.lo), _mm256_cvtepi32_ps(a.hi)}; }

NS_INLINE F32 lookup(const float* table, I32 index) {
  const F32 entries = load(table);
  const auto half = [&](__m256i i) NS_LAMBDA {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(entries.lo, i), _mm256_permutevar8x32_ps(entries.hi, i),
                            _mm256_castsi256_ps(_mm256_slli_epi32(i, 28)));
  };
  return {half(index.lo), half(index.hi)};
}
NS_INLINE I32 lookup_bytes(const uint8_t* table, I32 index) {
  const __m256i entries = _mm256_broadcastsi128_si256(load_128(table));
  return {_mm256_shuffle_epi8(entries, index.lo), _mm256_shuffle_epi8(entries, index.hi)};
}

// With the gather instruction, grids decode 20 to 45% slower on Zen 3.
template <class Index>
NS_INLINE I32 gather(const uint32_t* table, const Index* indices) {
  const auto half = [&](const Index* at) NS_LAMBDA {
    const auto entry = [&](int i) NS_LAMBDA { return _mm256_set1_epi32(static_cast<int>(table[at[i]])); };
    const auto pair = [&](int i) NS_LAMBDA { return _mm256_blend_epi32(entry(i), entry(i + 1), 0xaa); };
    const auto four = [&](int i) NS_LAMBDA { return _mm256_blend_epi32(pair(i), pair(i + 2), 0xcc); };
    return _mm256_blend_epi32(four(0), four(4), 0xf0);
  };
  return {half(indices), half(indices + 8)};
}

NS_INLINE I32 if_top_bit(I32 bytes, I32 yes, I32 no) {
  return {_mm256_blendv_epi8(no.lo, yes.lo, bytes.lo), _mm256_blendv_epi8(no.hi, yes.hi, bytes.hi)};
}
NS_INLINE I32 unless_top_bit(I32 bytes, uint8_t value) {
  const __m256i entries = _mm256_set1_epi8(static_cast<char>(value));
  return {_mm256_shuffle_epi8(entries, bytes.lo), _mm256_shuffle_epi8(entries, bytes.hi)};
}
template <int Steps>
NS_INLINE I32 rows_before(I32 a) {
  const __m256i up = _mm256_setr_epi32(7, 0, 1, 2, 3, 4, 5, 6);
  const __m256i lo = _mm256_permutevar8x32_epi32(a.lo, up), hi = _mm256_permutevar8x32_epi32(a.hi, up);
  const __m256i middle = _mm256_blend_epi32(hi, lo, 1);
  return Steps == 1 ? I32{middle, a.lo} : I32{_mm256_blend_epi32(lo, hi, 1), middle};
}
// Loads that are off by a lane take no arithmetic. With permutations, tcq4 decodes a fifth slower on Zen 3.
template <int Steps>
NS_INLINE I32 load_rows_before(const void* from) {
  const __m256i middle = load_256(plus(from, 28));
  if constexpr (Steps == 1) return {middle, load_256(from)};
  int32_t last;
  memcpy(&last, plus(from, 60), sizeof last);
  return {_mm256_blend_epi32(load_256(plus(from, -4)), _mm256_set1_epi32(last), 1), middle};
}

// 5 register pairs of sums, one of codes, a broadcast, a mask and the products.
constexpr int kWordAccumulators = 5;

// A half is the even bytes or the odd ones.
struct WordDot {
  static constexpr uint8_t kBias = 128;
  static NS_INLINE void store_words(void* to, I32 a) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
    const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(a.lo, a.hi), 0xd8);
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(order)));
  }
  template <int Half>
  static NS_INLINE I32 operand(I32 codes) {
    if constexpr (Half == 0) return codes & splat_int(0x00ff00ff);
    return {_mm256_srli_epi16(codes.lo, 8), _mm256_srli_epi16(codes.hi, 8)};
  }

  NS_INLINE void start(uint32_t value) { sum = splat_int(value); }
  template <int Half>
  NS_INLINE void add(I32 codes, const uint8_t* words) {
    const __m256i pair = _mm256_broadcastd_epi32(load_32(words + 4 * Half));
    I32 next = sum;
#ifdef __AVXVNNI__
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(next.lo) : "x"(codes.lo), "x"(pair));
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(next.hi) : "x"(codes.hi), "x"(pair));
#else
    next = next + I32{_mm256_madd_epi16(codes.lo, pair), _mm256_madd_epi16(codes.hi, pair)};
    asm("" : "+x"(next.lo), "+x"(next.hi));  // Or the compiler adds the products first, and spills them.
#endif
    sum = next;
  }
  NS_INLINE I32 total() const { return sum; }
  I32 sum;
};

}  // namespace nspeed::NS_ISA
