// The vector layer for 64-bit Arm with the dot product extension: each value is four registers. scalar.h says what
// each function does.
#pragma once

#include <arm_neon.h>

#include "isa/common.h"

namespace nspeed::NS_ISA {

// Of 8 register quadruples, one holds weights and one the activations and temporaries.
constexpr int kFloatAccumulators = 6;
constexpr int kIntAccumulators = 6;

struct F32 {
  float32x4_t part[4];
};
struct I32 {
  uint32x4_t part[4];
};

#define NS_EACH_PART(Type, expression)                               \
  Type result;                                                       \
  NS_UNROLL for (int i = 0; i < 4; ++i) result.part[i] = expression; \
  return result

NS_INLINE uint8x16_t load_16(const void* from, int at = 0) { return vld1q_u8(static_cast<const uint8_t*>(from) + at); }
NS_INLINE uint16x4_t load_words(const void* from, int part) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(from) + 8 * part));
}
NS_INLINE uint16x4_t widened_bytes(uint8x16_t bytes, int part) {
  const uint16x8_t half = part < 2 ? vmovl_u8(vget_low_u8(bytes)) : vmovl_high_u8(bytes);
  return part % 2 ? vget_high_u16(half) : vget_low_u16(half);
}
NS_INLINE float32x4_t from_halves(uint16x4_t halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }

NS_INLINE F32 splat(float value) { NS_EACH_PART(F32, vdupq_n_f32(value)); }
NS_INLINE F32 load(const float* from) { NS_EACH_PART(F32, vld1q_f32(from + 4 * i)); }
NS_INLINE F32 load_f16(const void* from) { NS_EACH_PART(F32, from_halves(load_words(from, i))); }
NS_INLINE F32 load_e5m2(const void* from) {
  NS_EACH_PART(F32, from_halves(vshl_n_u16(widened_bytes(load_16(from), i), 8)));
}
NS_INLINE void store(float* to, F32 a) { NS_UNROLL for (int i = 0; i < 4; ++i) vst1q_f32(to + 4 * i, a.part[i]); }
NS_INLINE void store_f16(uint16_t* to, F32 a) {
  NS_UNROLL for (int i = 0; i < 4; ++i) vst1_u16(to + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.part[i])));
}

NS_INLINE F32 operator+(F32 a, F32 b) { NS_EACH_PART(F32, vaddq_f32(a.part[i], b.part[i])); }
NS_INLINE F32 operator-(F32 a, F32 b) { NS_EACH_PART(F32, vsubq_f32(a.part[i], b.part[i])); }
NS_INLINE F32 operator*(F32 a, F32 b) { NS_EACH_PART(F32, vmulq_f32(a.part[i], b.part[i])); }
NS_INLINE F32 operator/(F32 a, F32 b) { NS_EACH_PART(F32, vdivq_f32(a.part[i], b.part[i])); }
NS_INLINE F32 fma(F32 a, F32 b, F32 c) { NS_EACH_PART(F32, vfmaq_f32(c.part[i], a.part[i], b.part[i])); }
NS_INLINE F32 if_less(F32 a, F32 b, F32 yes, F32 no) {
  NS_EACH_PART(F32, vbslq_f32(vcltq_f32(a.part[i], b.part[i]), yes.part[i], no.part[i]));
}
// Arm's own minimum and maximum treat NaN otherwise.
NS_INLINE F32 min(F32 a, F32 b) { return if_less(a, b, a, b); }
NS_INLINE F32 max(F32 a, F32 b) { return if_less(b, a, a, b); }

NS_INLINE float reduce_sum(F32 a) {
  const float32x4_t four = vaddq_f32(vaddq_f32(a.part[0], a.part[2]), vaddq_f32(a.part[1], a.part[3]));
  return vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)));
}
NS_INLINE float reduce_max(F32 a) {
  return vmaxvq_f32(vmaxq_f32(vmaxq_f32(a.part[0], a.part[2]), vmaxq_f32(a.part[1], a.part[3])));
}

template <int Distance>
NS_INLINE F32 swap_lanes(F32 a) {
  NS_EACH_PART(F32, Distance == 1   ? vrev64q_f32(a.part[i])
                    : Distance == 2 ? vextq_f32(a.part[i], a.part[i], 2)
                                    : a.part[i ^ Distance / 4]);
}

NS_INLINE void transpose(F32 (&rows)[16]) {
  F32 columns[16];
  NS_UNROLL for (int block = 0; block < 16; ++block) {
    const int down = block / 4, across = block % 4;
    const float32x4x2_t even = vzipq_f32(rows[4 * down].part[across], rows[4 * down + 2].part[across]);
    const float32x4x2_t odd = vzipq_f32(rows[4 * down + 1].part[across], rows[4 * down + 3].part[across]);
    NS_UNROLL for (int half = 0; half < 2; ++half) {
      columns[4 * across + 2 * half].part[down] = vzip1q_f32(even.val[half], odd.val[half]);
      columns[4 * across + 2 * half + 1].part[down] = vzip2q_f32(even.val[half], odd.val[half]);
    }
  }
  NS_UNROLL for (int i = 0; i < 16; ++i) rows[i] = columns[i];
}

NS_INLINE I32 splat_int(uint32_t value) { NS_EACH_PART(I32, vdupq_n_u32(value)); }
NS_INLINE I32 load_int(const void* from) { NS_EACH_PART(I32, vreinterpretq_u32_u8(load_16(from, 16 * i))); }
NS_INLINE I32 load_u8(const void* from) { NS_EACH_PART(I32, vmovl_u16(widened_bytes(load_16(from), i))); }
NS_INLINE I32 load_i8(const void* from) {
  const int8x16_t bytes = vreinterpretq_s8_u8(load_16(from));
  const int16x8_t halves[2] = {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
  NS_EACH_PART(I32,
               vreinterpretq_u32_s32(i % 2 ? vmovl_high_s16(halves[i / 2]) : vmovl_s16(vget_low_s16(halves[i / 2]))));
}
NS_INLINE I32 load_u16(const void* from) { NS_EACH_PART(I32, vmovl_u16(load_words(from, i))); }
NS_INLINE I32 load_folded(const void* from) {
  NS_EACH_PART(I32, vreinterpretq_u32_u8(load_16(from, i % 2 * 16)) >> (i / 2 * 4));
}
NS_INLINE void store(void* to, I32 a) {
  NS_UNROLL for (int i = 0; i < 4; ++i) vst1q_u8(static_cast<uint8_t*>(to) + 16 * i, vreinterpretq_u8_u32(a.part[i]));
}
NS_INLINE void store_i8(int8_t* to, I32 a) {
  const uint16x8_t low = vmovn_high_u32(vmovn_u32(a.part[0]), a.part[1]),
                   high = vmovn_high_u32(vmovn_u32(a.part[2]), a.part[3]);
  vst1q_s8(to, vreinterpretq_s8_u8(vmovn_high_u16(vmovn_u16(low), high)));
}

NS_INLINE I32 operator+(I32 a, I32 b) { NS_EACH_PART(I32, vaddq_u32(a.part[i], b.part[i])); }
NS_INLINE I32 operator&(I32 a, I32 b) { NS_EACH_PART(I32, vandq_u32(a.part[i], b.part[i])); }
NS_INLINE I32 operator|(I32 a, I32 b) { NS_EACH_PART(I32, vorrq_u32(a.part[i], b.part[i])); }
NS_INLINE I32 operator^(I32 a, I32 b) { NS_EACH_PART(I32, veorq_u32(a.part[i], b.part[i])); }
NS_INLINE I32 operator<<(I32 a, int bits) { NS_EACH_PART(I32, a.part[i] << bits); }
NS_INLINE I32 operator>>(I32 a, int bits) { NS_EACH_PART(I32, a.part[i] >> bits); }
NS_INLINE I32 shift_signed(I32 a, int bits) {
  NS_EACH_PART(I32, vreinterpretq_u32_s32(vreinterpretq_s32_u32(a.part[i]) >> bits));
}

NS_INLINE F32 as_float(I32 a) { NS_EACH_PART(F32, vreinterpretq_f32_u32(a.part[i])); }
NS_INLINE I32 as_int(F32 a) { NS_EACH_PART(I32, vreinterpretq_u32_f32(a.part[i])); }
NS_INLINE F32 to_float(I32 a) { NS_EACH_PART(F32, vcvtq_f32_s32(vreinterpretq_s32_u32(a.part[i]))); }

NS_INLINE F32 lookup(const float* table, I32 index) {
  const uint8x16x4_t entries = {{load_16(table), load_16(table, 16), load_16(table, 32), load_16(table, 48)}};
  // The four bytes of entry n are at 4n to 4n + 3.
  NS_EACH_PART(F32, vreinterpretq_f32_u8(
                        vqtbl4q_u8(entries, vreinterpretq_u8_u32((index.part[i] & 15) * 0x04040404 + 0x03020100))));
}
NS_INLINE I32 lookup_bytes(const uint8_t* table, I32 index) {
  NS_EACH_PART(I32, vreinterpretq_u32_u8(vqtbl1q_u8(load_16(table), vreinterpretq_u8_u32(index.part[i]))));
}

template <class Index>
NS_INLINE I32 gather(const uint32_t* table, const Index* indices) {
  NS_EACH_PART(I32, (uint32x4_t{table[indices[4 * i]], table[indices[4 * i + 1]], table[indices[4 * i + 2]],
                                table[indices[4 * i + 3]]}));
}

NS_INLINE uint32x4_t top_bit_mask(uint32x4_t bytes) {
  return vreinterpretq_u32_u8(vcltzq_s8(vreinterpretq_s8_u32(bytes)));
}
NS_INLINE I32 if_top_bit(I32 bytes, I32 yes, I32 no) {
  NS_EACH_PART(I32, vbslq_u32(top_bit_mask(bytes.part[i]), yes.part[i], no.part[i]));
}
NS_INLINE I32 unless_top_bit(I32 bytes, uint8_t value) {
  NS_EACH_PART(I32, vbicq_u32(vdupq_n_u32(value * 0x01010101u), top_bit_mask(bytes.part[i])));
}
template <int Steps>
NS_INLINE I32 rows_before(I32 a) {
  const auto above = [&](int i) NS_LAMBDA { return vextq_u32(a.part[(i + 3) % 4], a.part[i], 3); };
  return Steps == 1 ? I32{{above(2), above(3), a.part[0], a.part[1]}} : I32{{above(0), above(1), above(2), above(3)}};
}
template <int Steps>
NS_INLINE I32 load_rows_before(const void* from) {
  return rows_before<Steps>(load_int(from));
}

constexpr int dot_range(int bits) { return bits < 8 ? 7 : 8; }

// sdot takes two signed operands. Codes of up to 7 bits are that already, and full bytes are centred first.
template <int Bits>
struct Dot {
  static constexpr int kBias = Bits == 8 ? 128 : 0;
  static constexpr int kBestRun = 1;
  using Operand = I32;
  static NS_INLINE Operand operand(I32 codes) { NS_EACH_PART(I32, codes.part[i] ^ kBias * 0x01010101u); }

  template <int Step, bool Last>
  NS_INLINE void add(const Operand& codes, I32 activations) {
    // By lane, a plain load of the four activations serves, with no step to copy them across a register.
    const int8x8_t four = vcreate_s8(vgetq_lane_u32(activations.part[0], 0));
    NS_UNROLL for (int i = 0; i < 4; ++i) {
      const int32x4_t before = vreinterpretq_s32_u32(sum.part[i]);
      sum.part[i] = vreinterpretq_u32_s32(vdotq_lane_s32(before, vreinterpretq_s8_u32(codes.part[i]), four, 0));
    }
  }
  I32 sum;
};

constexpr int kWordAccumulators = 3;

// sdot takes bytes, so a word is two signed ones, and a half is the low or the high bytes of the words.
struct WordDot {
  static constexpr uint8_t kBias = 0;
  static NS_INLINE void store_words(void* to, I32 a) {
    int8_t bytes[2][16];
    store_i8(bytes[0], a);
    store_i8(bytes[1], (a + splat_int(128)) >> 8);
    const uint32x4_t low = vreinterpretq_u32_s8(vld1q_s8(bytes[0])), high = vreinterpretq_u32_s8(vld1q_s8(bytes[1]));
    vst1q_u8(static_cast<uint8_t*>(to), vreinterpretq_u8_u32(vzip1q_u32(low, high)));
    vst1q_u8(static_cast<uint8_t*>(to) + 16, vreinterpretq_u8_u32(vzip2q_u32(low, high)));
  }
  template <int Half>
  static NS_INLINE I32 operand(I32 codes) {
    return codes;
  }

  NS_INLINE void start(uint32_t value) {
    sums[0] = splat_int(value);
    sums[1] = splat_int(0);
  }
  template <int Half>
  NS_INLINE void add(I32 codes, const uint8_t* words) {
    const int8x8_t bytes = vreinterpret_s8_u8(vld1_u8(words));
    NS_UNROLL for (int i = 0; i < 4; ++i) {
      const int32x4_t sum = vreinterpretq_s32_u32(sums[Half].part[i]);
      sums[Half].part[i] = vreinterpretq_u32_s32(vdotq_lane_s32(sum, vreinterpretq_s8_u32(codes.part[i]), bytes, Half));
    }
  }
  NS_INLINE I32 total() const { return sums[0] + (sums[1] << 8); }
  I32 sums[2];
};

#undef NS_EACH_PART

}  // namespace nspeed::NS_ISA
