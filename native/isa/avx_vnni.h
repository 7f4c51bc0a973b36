// The vector layer for AVX2 with the 256-bit dot product.
#pragma once

#include "isa/ymm.h"

namespace nspeed::NS_ISA {

constexpr int kIntAccumulators = 6;

constexpr int dot_range(int) { return 8; }

template <int Bits>
struct Dot {
  static constexpr int kBias = 0;
  static constexpr int kBestRun = 1;
  using Operand = I32;
  static NS_INLINE Operand operand(I32 codes) { return codes; }

  template <int Step, bool Last>
  NS_INLINE void add(const Operand& codes, I32 activations) {
    // In assembly, as in avx512.h. Without {vex}, the assembler would pick the AVX-512 encoding.
    I32 total = sum;
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total.lo) : "x"(codes.lo), "x"(activations.lo));
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total.hi) : "x"(codes.hi), "x"(activations.lo));
    sum = total;
  }
  I32 sum;
};

}  // namespace nspeed::NS_ISA
