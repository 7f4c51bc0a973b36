// The AVX-512 layer, with the bf16 instructions. They round to the nearest even, and take subnormal numbers as zero.
#pragma once

#include "isa/avx512.h"

namespace nspeed::NS_ISA {

NS_INLINE void store_bf16(uint16_t* to, F32 a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(a.v)));
}

// Each lane gets the bits of two bf16 numbers: `first` in its low half, and `second` in its high half.
NS_INLINE F32 pair_bf16(F32 first, F32 second) {
  const __m512i both = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second.v, first.v));
  const I32 lanes = {_mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)};
  const I32 order = lanes + (lanes << 16) + splat_int(16 << 16);
  return {_mm512_castsi512_ps(_mm512_permutexvar_epi16(order.v, both))};
}

// Adds the products of each lane's two pairs.
NS_INLINE F32 dot_bf16(F32 a, F32 b, F32 sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.v) : "v"(a.v), "v"(b.v));  // Not the intrinsic, for the reason given in Dot.
  return sum;
}

}  // namespace nspeed::NS_ISA
