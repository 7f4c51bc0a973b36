// The vector layer for AVX-512 with VNNI: each value is one register. scalar.h says what each function does.
#pragma once

#include "isa/x86.h"

namespace nspeed::NS_ISA {

// 6 tokens x 4 vectors: with 4 vectors of weights and a broadcast, they fit in 32 registers.
constexpr int kFloatAccumulators = 24;
constexpr int kIntAccumulators = 24;

struct F32 {
  __m512 v;
};
struct I32 {
  __m512i v;
};

NS_INLINE F32 splat(float value) { return {_mm512_set1_ps(value)}; }
NS_INLINE F32 load(const float* from) { return {_mm512_loadu_ps(from)}; }
NS_INLINE F32 load_f16(const void* from) { return {_mm512_cvtph_ps(load_256(from))}; }
NS_INLINE F32 load_e5m2(const void* from) {
  return {_mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_128(from)), 8))};
}
NS_INLINE void store(float* to, F32 a) { _mm512_storeu_ps(to, a.v); }
NS_INLINE void store_f16(uint16_t* to, F32 a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(a.v, _MM_FROUND_TO_NEAREST_INT));
}

NS_INLINE F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.v, b.v)}; }
NS_INLINE F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.v, b.v)}; }
NS_INLINE F32 operator*(F32 a, F32 b) { return {_mm512_mul_ps(a.v, b.v)}; }
NS_INLINE F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.v, b.v)}; }
NS_INLINE F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
NS_INLINE F32 if_less(F32 a, F32 b, F32 yes, F32 no) {
  return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ), no.v, yes.v)};
}
NS_INLINE F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.v, b.v)}; }
NS_INLINE F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.v, b.v)}; }
NS_INLINE float reduce_sum(F32 a) {
  return reduce_sum(_mm256_add_ps(_mm512_castps512_ps256(a.v), _mm512_extractf32x8_ps(a.v, 1)));
}
NS_INLINE float reduce_max(F32 a) {
  return reduce_max(_mm256_max_ps(_mm512_castps512_ps256(a.v), _mm512_extractf32x8_ps(a.v, 1)));
}

template <int Distance>
NS_INLINE F32 swap_lanes(F32 a) {
  if constexpr (Distance == 1) return {_mm512_shuffle_ps(a.v, a.v, 0xb1)};
  if constexpr (Distance == 2) return {_mm512_shuffle_ps(a.v, a.v, 0x4e)};
  if constexpr (Distance == 4) return {_mm512_shuffle_f32x4(a.v, a.v, 0xb1)};
  return {_mm512_shuffle_f32x4(a.v, a.v, 0x4e)};
}

NS_INLINE void transpose(F32 (&rows)[16]) {
  __m512 a[16], b[16];
  NS_UNROLL for (int i = 0; i < 16; i += 2) {
    b[i] = _mm512_unpacklo_ps(rows[i].v, rows[i + 1].v);
    b[i + 1] = _mm512_unpackhi_ps(rows[i].v, rows[i + 1].v);
  }
  NS_UNROLL for (int i = 0; i < 16; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    a[i] = _mm512_shuffle_ps(b[first], b[first + 2], 0x44);
    a[i + 1] = _mm512_shuffle_ps(b[first], b[first + 2], 0xee);
  }
  // Each 128-bit lane now holds part of one column: what is left is a 4 x 4 transpose of lanes.
  NS_UNROLL for (int i = 0; i < 4; ++i) {
    const __m512 even_top = _mm512_shuffle_f32x4(a[i], a[i + 4], 0x88);
    const __m512 odd_top = _mm512_shuffle_f32x4(a[i], a[i + 4], 0xdd);
    const __m512 even_bottom = _mm512_shuffle_f32x4(a[i + 8], a[i + 12], 0x88);
    const __m512 odd_bottom = _mm512_shuffle_f32x4(a[i + 8], a[i + 12], 0xdd);
    rows[i].v = _mm512_shuffle_f32x4(even_top, even_bottom, 0x88);
    rows[i + 4].v = _mm512_shuffle_f32x4(odd_top, odd_bottom, 0x88);
    rows[i + 8].v = _mm512_shuffle_f32x4(even_top, even_bottom, 0xdd);
    rows[i + 12].v = _mm512_shuffle_f32x4(odd_top, odd_bottom, 0xdd);
  }
}

NS_INLINE I32 splat_int(uint32_t value) { return {_mm512_set1_epi32(static_cast<int>(value))}; }
NS_INLINE I32 load_int(const void* from) { return {_mm512_loadu_si512(from)}; }
NS_INLINE I32 load_u8(const void* from) { return {_mm512_cvtepu8_epi32(load_128(from))}; }
NS_INLINE I32 load_i8(const void* from) { return {_mm512_cvtepi8_epi32(load_128(from))}; }
NS_INLINE I32 load_u16(const void* from) { return {_mm512_cvtepu16_epi32(load_256(from))}; }
NS_INLINE I32 load_folded(const void* from) {
  const __m512i twice = _mm512_broadcast_i64x4(load_256(from));
  return {_mm512_mask_srli_epi32(twice, 0xff00, twice, 4)};
}
NS_INLINE void store(void* to, I32 a) { _mm512_storeu_si512(to, a.v); }
NS_INLINE void store_i8(int8_t* to, I32 a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtsepi32_epi8(a.v));
}

NS_INLINE I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.v, b.v)}; }
NS_INLINE I32 operator&(I32 a, I32 b) { return {_mm512_and_si512(a.v, b.v)}; }
NS_INLINE I32 operator|(I32 a, I32 b) { return {_mm512_or_si512(a.v, b.v)}; }
NS_INLINE I32 operator^(I32 a, I32 b) { return {_mm512_xor_si512(a.v, b.v)}; }
NS_INLINE I32 operator<<(I32 a, int bits) { return {_mm512_slli_epi32(a.v, bits)}; }
NS_INLINE I32 operator>>(I32 a, int bits) { return {_mm512_srli_epi32(a.v, bits)}; }
NS_INLINE I32 shift_signed(I32 a, int bits) { return {_mm512_srai_epi32(a.v, bits)}; }

NS_INLINE F32 as_float(I32 a) { return {_mm512_castsi512_ps(a.v)}; }
NS_INLINE I32 as_int(F32 a) { return {_mm512_castps_si512(a.v)}; }
NS_INLINE F32 to_float(I32 a) { return {_mm512_cvtepi32_ps(a.v)}; }

NS_INLINE F32 lookup(const float* table, I32 index) { return {_mm512_permutexvar_ps(index.v, load(table).v)}; }
NS_INLINE I32 lookup_bytes(const uint8_t* table, I32 index) {
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), index.v)};
}

template <class Index>
NS_INLINE I32 gather(const uint32_t* table, const Index* indices) {
  return {_mm512_i32gather_epi32((sizeof(Index) == 1 ? load_u8(indices) : load_u16(indices)).v, table, 4)};
}

NS_INLINE I32 if_top_bit(I32 bytes, I32 yes, I32 no) {
  return {_mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes.v), no.v, yes.v)};
}
NS_INLINE I32 unless_top_bit(I32 bytes, uint8_t value) {
  return {_mm512_shuffle_epi8(_mm512_set1_epi8(static_cast<char>(value)), bytes.v)};
}
template <int Steps>
NS_INLINE I32 rows_before(I32 a) {
  if constexpr (Steps == 2) return {_mm512_alignr_epi32(a.v, a.v, 15)};
  return {_mm512_permutexvar_epi32(_mm512_setr_epi32(7, 8, 9, 10, 11, 12, 13, 14, 0, 1, 2, 3, 4, 5, 6, 7), a.v)};
}
template <int Steps>
NS_INLINE I32 load_rows_before(const void* from) {
  return rows_before<Steps>(load_int(from));
}

constexpr int dot_range(int) { return 8; }

template <int Bits>
struct Dot {
  static constexpr int kBias = 0;
  static constexpr int kBestRun = 1;
  using Operand = I32;
  static NS_INLINE Operand operand(I32 codes) { return codes; }

  template <int Step, bool Last>
  NS_INLINE void add(const Operand& codes, I32 activations) {
    // With the intrinsic, GCC 12 copies each accumulator before and after, and then runs out of registers.
    __m512i total = sum.v;
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes.v), "v"(activations.v));
    sum.v = total;
  }
  I32 sum;
};

constexpr int kWordAccumulators = 16;  // Each query also holds two broadcasts.

// A half is the even bytes or the odd ones.
struct WordDot {
  static constexpr uint8_t kBias = 128;
  static NS_INLINE void store_words(void* to, I32 a) {
    const __m256i words = _mm512_cvtepi32_epi16(a.v);
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(words, 0xd8), 0xd8));
  }
  template <int Half>
  static NS_INLINE I32 operand(I32 codes) {
    if constexpr (Half == 0) return codes & splat_int(0x00ff00ff);
    return {_mm512_srli_epi16(codes.v, 8)};
  }

  NS_INLINE void start(uint32_t value) { sum = splat_int(value); }
  template <int Half>
  NS_INLINE void add(I32 codes, const uint8_t* words) {
    __m512i next = sum.v;
    asm("vpdpwssd %2, %1, %0" : "+v"(next) : "v"(codes.v), "v"(_mm512_broadcastd_epi32(load_32(words + 4 * Half))));
    sum.v = next;
  }
  NS_INLINE I32 total() const { return sum; }
  I32 sum;
};

}  // namespace nspeed::NS_ISA
