// The vector layer for AVX2, which builds a dot product from 16-bit multiplications.
#pragma once

#include "isa/ymm.h"

namespace nspeed::NS_ISA {

constexpr int kIntAccumulators = 4;  // The products need registers too.

// Stops the compiler from regrouping a chain of integer sums into a tree, which would spill every product.
NS_INLINE void keep_in_order(I32& a) { asm("" : "+x"(a.lo), "+x"(a.hi)); }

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

}  // namespace nspeed::NS_ISA
