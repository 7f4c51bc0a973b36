// A long int8 dot product whose operands have bounded norms.
//
// Of each four terms, the first two belong to one half of the sum and the last two to the other. The caller sees to it
// that each half's sum fits 16 bits, and that no value is beyond kBoundedValue.
#pragma once

#include "kernels/math.h"

namespace nspeed::NS_ISA {

// Two products of that and 128 more than that fit 16 bits.
constexpr int kBoundedValue = 79;

#ifdef NS_PAIRED_DOT
// Without a dot product instruction, the halves stay in 16 bits to the end. They may wrap on the way.
struct BoundedDot {
  using Operand = I32;
  static NS_INLINE Operand operand(I32 biased) { return biased; }
  // Given the sums of the halves of the signed operand. The other one has a bias of 128.
  static NS_INLINE I32 start(I32 first, I32 second) {
    const I32 zero = splat_int(0);
    return ((zero - first) << 7 & splat_int(0xffff)) | (zero - second) << 23;
  }

  NS_INLINE void begin(uint32_t start) { words = splat_int(start); }
  NS_INLINE void add(const Operand& biased, I32 four) {
    // In assembly, since 12 sums leave one register for a product and the compiler would take two.
    __m256i product;
    asm("vpmaddubsw %5, %3, %2\n\tvpaddw %2, %0, %0\n\tvpmaddubsw %5, %4, %2\n\tvpaddw %2, %1, %1"
        : "+x"(words.lo), "+x"(words.hi), "=&x"(product)
        : "x"(biased.lo), "x"(biased.hi), "x"(four.lo));
  }
  NS_INLINE I32 total() const { return widen_pairs(words); }
  I32 words;
};
#else
struct BoundedDot {
  using Operand = Dot<8>::Operand;
  static NS_INLINE Operand operand(I32 biased) { return Dot<8>::operand(biased); }
  static NS_INLINE I32 start(I32 first, I32 second) {
    return round_to_int(to_float(first + second) * splat(Dot<8>::kBias - 128.f));
  }

  NS_INLINE void begin(uint32_t start) { dot.sum = splat_int(start); }
  NS_INLINE void add(const Operand& biased, I32 four) { dot.add<0, true>(biased, four); }
  NS_INLINE I32 total() const { return dot.sum; }
  Dot<8> dot;
};
#endif

}  // namespace nspeed::NS_ISA
