// NEON with the int8 matrix instructions, which do twice the multiplications of sdot.
#pragma once

#include "isa/neon.h"

namespace nspeed::NS_ISA {

// 3 pairs of tokens take 24 registers for their sums and 3 for their activations, which leaves 5 for codes.
constexpr int kMatrixPairs = 3;

// Sums the products of unsigned codes and signed activations, for 16 rows x 2 tokens, 8 inputs at a time.
// An operand of usmmla is 2 rows or 2 tokens x 8 inputs, and its result their 2 x 2 sums.
struct MatrixDot {
  static constexpr int kInputs = 8, kRowPairs = 8, kOperandBytes = 16;

  // Turns two consecutive tiles of 4 inputs into an operand for each pair of rows.
  static NS_INLINE void pair_rows(uint8_t* tiles) {
    const I32 first = load_int(tiles), second = load_int(tiles + sizeof(I32));
    NS_UNROLL for (int i = 0; i < 4; ++i) {
      vst1q_u8(tiles + 2 * i * kOperandBytes, vreinterpretq_u8_u32(vzip1q_u32(first.part[i], second.part[i])));
      vst1q_u8(tiles + (2 * i + 1) * kOperandBytes, vreinterpretq_u8_u32(vzip2q_u32(first.part[i], second.part[i])));
    }
  }

  // Turns 16 inputs of two tokens into two operands.
  static NS_INLINE void pair_tokens(const int8_t* first, const int8_t* second, int8_t* out) {
    const int64x2_t a = vreinterpretq_s64_s8(vld1q_s8(first)), b = vreinterpretq_s64_s8(vld1q_s8(second));
    vst1q_s8(out, vreinterpretq_s8_s64(vzip1q_s64(a, b)));
    vst1q_s8(out + kOperandBytes, vreinterpretq_s8_s64(vzip2q_s64(a, b)));
  }

  // Where the sums of each token start.
  NS_INLINE void start(int32_t first, int32_t second) {
    const int32x4_t both = vzip1q_s32(vdupq_n_s32(first), vdupq_n_s32(second));
    NS_UNROLL for (int32x4_t& sum : sums) sum = both;
  }

  // Adds 8 inputs to the sums of several pairs of tokens, whose operands lie `stride` bytes apart.
  template <int Pairs>
  static NS_INLINE void add(MatrixDot (&dots)[Pairs], const uint8_t* codes, const int8_t* activations, size_t stride) {
    int8x16_t tokens[Pairs];
    NS_UNROLL for (int pair = 0; pair < Pairs; ++pair) tokens[pair] = vld1q_s8(activations + pair * stride);
    NS_UNROLL for (int i = 0; i < kRowPairs; ++i) {
      // Otherwise the compiler loads all the codes first, and spills sums to make room.
      if (i == kRowPairs / 2) asm volatile("" ::: "memory");
      const uint8x16_t rows = vld1q_u8(codes + i * kOperandBytes);
      NS_UNROLL for (int pair = 0; pair < Pairs; ++pair) dots[pair].sums[i] =
          vusmmlaq_s32(dots[pair].sums[i], rows, tokens[pair]);
    }
  }

  // The sums of token 0 or 1, a row in each lane.
  NS_INLINE I32 total(int token) const {
    I32 rows;
    NS_UNROLL for (int i = 0; i < 4; ++i) {
      const int32x4_t a = sums[2 * i], b = sums[2 * i + 1];
      rows.part[i] = vreinterpretq_u32_s32(token ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b));
    }
    return rows;
  }

  int32x4_t sums[kRowPairs];
};

}  // namespace nspeed::NS_ISA
