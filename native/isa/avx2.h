// The vector layer for AVX2, which builds a dot product from 16-bit multiplications.
#pragma once

#include "isa/ymm.h"

namespace nspeed::NS_ISA {

constexpr int kIntAccumulators = 4;  // The products need registers too.

// Stops the compiler from regrouping a chain of integer sums into a tree, which would spill every product.
NS_INLINE void keep_in_order(I32& a) { asm("" : "+x"(a.lo), "+x"(a.hi)); }

// Values that pass through here are computed in the order of the source.
#define NS_HAND_SCHEDULES
NS_INLINE I32 in_turn(I32 a) {
  asm volatile("" : "+x"(a.lo), "+x"(a.hi));
  return a;
}

NS_INLINE I32 widen_pairs(I32 words) {
  const __m256i ones = _mm256_set1_epi16(1);
  return {_mm256_madd_epi16(words.lo, ones), _mm256_madd_epi16(words.hi, ones)};
}

constexpr int dot_range(int bits) { return bits < 4 ? 4 : bits; }

// vpmaddubsw gives sums of two products in 16 bits, and narrow codes leave room to add several before widening.
template <int Bits>
struct Dot {
  static constexpr int kBias = 0;
  static constexpr int kBestRun = 32767 / (2 * 127 * ((1 << Bits) - 1));
  using Operand = I32;
  static NS_INLINE Operand operand(I32 codes) { return codes; }

  template <int Step, bool Last>
  NS_INLINE void add(const Operand& codes, I32 activations) {
    const I32 pairs = {_mm256_maddubs_epi16(codes.lo, activations.lo), _mm256_maddubs_epi16(codes.hi, activations.lo)};
    if constexpr (Step % kBestRun == 0) {
      words = pairs;
    } else {
      words = {_mm256_add_epi16(words.lo, pairs.lo), _mm256_add_epi16(words.hi, pairs.hi)};
    }
    keep_in_order(words);
    if constexpr (Last || (Step + 1) % kBestRun == 0) {
      sum = sum + widen_pairs(words);
      keep_in_order(sum);
    }
  }
  I32 sum, words;
};

// Two products of full bytes would saturate. Centred codes with their signs moved to the activations do not.
template <>
struct Dot<8> {
  static constexpr int kBias = 128;
  static constexpr int kBestRun = 1;
  struct Operand {
    I32 centred, magnitude;
  };
  static NS_INLINE Operand operand(I32 codes) {
    const __m256i top = _mm256_set1_epi8(-128);
    const I32 centred = {_mm256_xor_si256(codes.lo, top), _mm256_xor_si256(codes.hi, top)};
    return {centred, {_mm256_abs_epi8(centred.lo), _mm256_abs_epi8(centred.hi)}};
  }

  template <int Step, bool Last>
  NS_INLINE void add(const Operand& codes, I32 activations) {
    sum = sum +
          widen_pairs({_mm256_maddubs_epi16(codes.magnitude.lo, _mm256_sign_epi8(activations.lo, codes.centred.lo)),
                       _mm256_maddubs_epi16(codes.magnitude.hi, _mm256_sign_epi8(activations.lo, codes.centred.hi))});
    keep_in_order(sum);
  }
  I32 sum;
};

NS_INLINE I32 operator-(I32 a, I32 b) { return {_mm256_sub_epi32(a.lo, b.lo), _mm256_sub_epi32(a.hi, b.hi)}; }

// Winograd's inner product: (w0 + x1)(w1 + x0) is w0 x0 + w1 x1, plus w0 w1 and x0 x1, which each depend on one side.
// It works on 16-bit words, and takes half the multiplications of Dot<8>.
#define NS_PAIRED_DOT
struct PairedDot {
  // The first and third of each four bytes, and the second and fourth.
  struct Words {
    I32 even, odd;
    // The term that depends on these words alone.
    NS_INLINE I32 own_products() const {
      return {_mm256_madd_epi16(even.lo, odd.lo), _mm256_madd_epi16(even.hi, odd.hi)};
    }
  };
  static NS_INLINE Words of_unsigned(I32 bytes) {
    return {bytes & splat_int(0x00ff00ff), {_mm256_srli_epi16(bytes.lo, 8), _mm256_srli_epi16(bytes.hi, 8)}};
  }
  static NS_INLINE Words of_signed(I32 bytes) {
    const auto odd = [](I32 a) NS_LAMBDA { return I32{_mm256_srai_epi16(a.lo, 8), _mm256_srai_epi16(a.hi, 8)}; };
    return {odd(bytes << 8), odd(bytes)};
  }
  // `count` is a multiple of 4.
  static NS_INLINE int32_t total(const int32_t* values, int count) {
    __m128i sums = load_128(values);
    for (int i = 4; i < count; i += 4) sums = _mm_add_epi32(sums, load_128(values + i));
    sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xb1)));
  }
  // Without this, the compiler would load the words again for each token.
  static NS_INLINE void hold(Words& codes) {
    keep_in_order(codes.even);
    keep_in_order(codes.odd);
  }

  NS_INLINE void add(const Words& codes, const int32_t* even, const int32_t* odd) {
    // The sums and the codes leave four registers, so one token's loads must not move before another's additions.
    asm volatile("" ::: "memory");
    const __m256i x0 = _mm256_set1_epi32(*even), x1 = _mm256_set1_epi32(*odd);
    sum.lo = _mm256_add_epi32(
        sum.lo, _mm256_madd_epi16(_mm256_add_epi16(codes.even.lo, x1), _mm256_add_epi16(codes.odd.lo, x0)));
    sum.hi = _mm256_add_epi32(
        sum.hi, _mm256_madd_epi16(_mm256_add_epi16(codes.even.hi, x1), _mm256_add_epi16(codes.odd.hi, x0)));
    asm volatile("" : "+x"(sum.lo), "+x"(sum.hi));
  }
  I32 sum;
};

}  // namespace nspeed::NS_ISA
