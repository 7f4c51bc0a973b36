// The vector layer in portable C++: the fallback for any CPU, and the oracle for the other layers.
#pragma once

#include "isa/common.h"

namespace nspeed::NS_ISA {

constexpr int kFloatAccumulators = 2;
constexpr int kIntAccumulators = 2;

// The compiler's own vectors, which it builds from whatever the CPU has. A loop over the lanes in every step of every
// tile would take minutes to compile, so the few operations that need one are kept out of line.
using FourFloats = float __attribute__((vector_size(16)));
using FourInts = uint32_t __attribute__((vector_size(16)));
using FourSigned = int32_t __attribute__((vector_size(16)));

struct F32 {
  using Lane = float;
  FourFloats part[4];
  Lane operator[](int i) const { return part[i / 4][i % 4]; }
};
struct I32 {
  using Lane = uint32_t;
  FourInts part[4];
  Lane operator[](int i) const { return part[i / 4][i % 4]; }
};

#define NS_OUT_OF_LINE inline __attribute__((noinline))

#define NS_EACH_PART(Type, expression)                           \
  const auto part = [&](int i) NS_LAMBDA { return expression; }; \
  return Type {                                                  \
    {                                                            \
      part(0), part(1), part(2), part(3)                         \
    }                                                            \
  }

#define NS_EACH_LANE(Type, expression)                \
  Type::Lane lanes[16];                               \
  for (int i = 0; i < 16; ++i) lanes[i] = expression; \
  return from_bytes<Type>(lanes)

template <class To, class From>
inline To from_bytes(const From* bytes, int index = 0) {
  To value;
  memcpy(&value, reinterpret_cast<const char*>(bytes) + index * sizeof(To), sizeof(To));
  return value;
}

inline float half_to_float(uint32_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const uint32_t widened = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000u : 0x38000000u);
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24f : from_bytes<float>(&widened);
  return half & 0x8000 ? -value : value;
}

inline uint16_t float_to_half(float value) {
  const uint32_t bits = from_bytes<uint32_t>(&value), magnitude = bits & 0x7fffffff;
  uint32_t half = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;  // Rounds to the nearest even.
  if (magnitude < 0x38800000) half = static_cast<uint32_t>(rintf(fabsf(value) * 0x1p24f));
  if (magnitude >= 0x477ff000) half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  return static_cast<uint16_t>(half | (bits >> 16 & 0x8000));
}

inline F32 splat(float value) {
  const FourFloats four = {value, value, value, value};
  return {{four, four, four, four}};
}
inline F32 load(const float* from) { NS_EACH_PART(F32, from_bytes<FourFloats>(from, i)); }
NS_OUT_OF_LINE F32 load_f16(const void* from) { NS_EACH_LANE(F32, half_to_float(from_bytes<uint16_t>(from, i))); }
NS_OUT_OF_LINE F32 load_e5m2(const void* from) { NS_EACH_LANE(F32, half_to_float(from_bytes<uint8_t>(from, i) << 8)); }
inline void store(float* to, F32 a) { memcpy(to, &a, sizeof a); }
NS_OUT_OF_LINE void store_f16(uint16_t* to, F32 a) {
  for (int i = 0; i < 16; ++i) to[i] = float_to_half(a[i]);
}

inline F32 operator+(F32 a, F32 b) { NS_EACH_PART(F32, a.part[i] + b.part[i]); }
inline F32 operator-(F32 a, F32 b) { NS_EACH_PART(F32, a.part[i] - b.part[i]); }
inline F32 operator*(F32 a, F32 b) { NS_EACH_PART(F32, a.part[i] * b.part[i]); }
inline F32 operator/(F32 a, F32 b) { NS_EACH_PART(F32, a.part[i] / b.part[i]); }
#ifdef FP_FAST_FMAF
NS_OUT_OF_LINE F32 fma(F32 a, F32 b, F32 c) { NS_EACH_LANE(F32, fmaf(a[i], b[i], c[i])); }
#else
inline F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }  // An FMA in software would be far slower.
#endif
// a < b ? yes : no, in each lane.
inline F32 if_less(F32 a, F32 b, F32 yes, F32 no) {
  NS_EACH_PART(F32, a.part[i] < b.part[i] ? yes.part[i] : no.part[i]);
}
// Both give `b` when either is NaN.
inline F32 min(F32 a, F32 b) { return if_less(a, b, a, b); }
inline F32 max(F32 a, F32 b) { return if_less(b, a, a, b); }

// Reductions fold the upper half onto the lower half, in every layer.
template <class Combine>
inline float fold(F32 a, Combine combine) {
  float lanes[16];
  store(lanes, a);
  for (int half = 8; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  return lanes[0];
}
NS_OUT_OF_LINE float reduce_sum(F32 a) {
  return fold(a, [](float x, float y) { return x + y; });
}
NS_OUT_OF_LINE float reduce_max(F32 a) {
  return fold(a, [](float x, float y) { return x > y ? x : y; });
}

// Lane i gets lane i ^ Distance, for a Distance of 1, 2, 4 or 8.
template <int Distance>
NS_OUT_OF_LINE F32 swap_lanes(F32 a) {
  NS_EACH_LANE(F32, a[i ^ Distance]);
}

NS_OUT_OF_LINE void transpose(F32 (&rows)[16]) {
  float columns[16][16];
  for (int i = 0; i < 16; ++i)
    for (int j = 0; j < 16; ++j) columns[j][i] = rows[i][j];
  memcpy(rows, columns, sizeof columns);
}

inline I32 splat_int(uint32_t value) {
  const FourInts four = {value, value, value, value};
  return {{four, four, four, four}};
}
inline I32 load_int(const void* from) { NS_EACH_PART(I32, from_bytes<FourInts>(from, i)); }
NS_OUT_OF_LINE I32 load_u8(const void* from) { NS_EACH_LANE(I32, from_bytes<uint8_t>(from, i)); }
NS_OUT_OF_LINE I32 load_i8(const void* from) { NS_EACH_LANE(I32, from_bytes<int8_t>(from, i)); }
NS_OUT_OF_LINE I32 load_u16(const void* from) { NS_EACH_LANE(I32, from_bytes<uint16_t>(from, i)); }
// Reads 32 bytes: lanes 0 to 7 get them as they are, and lanes 8 to 15 get them shifted down by four bits.
NS_OUT_OF_LINE I32 load_folded(const void* from) {
  NS_EACH_LANE(I32, from_bytes<uint32_t>(from, i % 8) >> (i / 8 * 4));
}
inline void store(void* to, I32 a) { memcpy(to, &a, sizeof a); }
NS_OUT_OF_LINE void store_i8(int8_t* to, I32 a) {
  for (int i = 0; i < 16; ++i) to[i] = static_cast<int8_t>(a[i]);
}

inline I32 operator+(I32 a, I32 b) { NS_EACH_PART(I32, a.part[i] + b.part[i]); }
inline I32 operator&(I32 a, I32 b) { NS_EACH_PART(I32, a.part[i] & b.part[i]); }
inline I32 operator|(I32 a, I32 b) { NS_EACH_PART(I32, a.part[i] | b.part[i]); }
inline I32 operator^(I32 a, I32 b) { NS_EACH_PART(I32, a.part[i] ^ b.part[i]); }
inline I32 operator<<(I32 a, int bits) { NS_EACH_PART(I32, a.part[i] << bits); }
inline I32 operator>>(I32 a, int bits) { NS_EACH_PART(I32, a.part[i] >> bits); }
inline I32 shift_signed(I32 a, int bits) { NS_EACH_PART(I32, FourInts(FourSigned(a.part[i]) >> bits)); }

inline F32 as_float(I32 a) { NS_EACH_PART(F32, FourFloats(a.part[i])); }
inline I32 as_int(F32 a) { NS_EACH_PART(I32, FourInts(a.part[i])); }
inline F32 to_float(I32 a) { NS_EACH_PART(F32, __builtin_convertvector(FourSigned(a.part[i]), FourFloats)); }

// Both read a table of 16 entries: by the low four bits of each lane, or by each byte, which must be below 16.
NS_OUT_OF_LINE F32 lookup(const float* table, I32 index) { NS_EACH_LANE(F32, table[index[i] & 15]); }
NS_OUT_OF_LINE I32 lookup_bytes(const uint8_t* table, I32 index) {
  uint8_t bytes[64];
  for (int i = 0; i < 64; ++i) bytes[i] = table[from_bytes<uint8_t>(&index, i) & 15];
  return load_int(bytes);
}

// Lane i gets table[indices[i]], for indices of 8 or 16 bits.
template <class Index>
NS_OUT_OF_LINE I32 gather(const uint32_t* table, const Index* indices) {
  NS_EACH_LANE(I32, table[indices[i]]);
}

// In each byte: `yes` if the top bit of `bytes` is set, else `no`.
NS_OUT_OF_LINE I32 if_top_bit(I32 bytes, I32 yes, I32 no) {
  NS_EACH_PART(I32, no.part[i] ^ ((no.part[i] ^ yes.part[i]) & (bytes.part[i] >> 7 & 0x01010101) * 255));
}
inline I32 unless_top_bit(I32 bytes, uint8_t value) {
  return if_top_bit(bytes, splat_int(0), splat_int(value * 0x01010101u));
}
// Each row gets the one that is 1 or 2 before it in a trellis's ring: 0, 8, 1, 9, ..., 7, 15, with a twist at the seam.
template <int Steps>
NS_OUT_OF_LINE I32 rows_before(I32 a) {
  NS_EACH_LANE(I32, a[Steps == 2 ? (i + 15) % 16 : i < 8 ? i + 7 : i - 8]);
}
// The same, from memory. A layer may read the four bytes before `from`, and ignore them.
template <int Steps>
inline I32 load_rows_before(const void* from) {
  return rows_before<Steps>(load_int(from));
}

NS_OUT_OF_LINE void add_products(I32& sum, const I32& codes, uint32_t activations) {
  uint32_t total[16], bytes[16];
  store(total, sum);
  store(bytes, codes);
  for (int j = 0; j < 32; j += 8) {
    const int16_t activation = static_cast<int8_t>(activations >> j);
    for (int i = 0; i < 16; ++i) total[i] += static_cast<int16_t>(bytes[i] >> j & 255) * activation;
  }
  sum = load_int(total);
}

// The widest codes that `Dot` handles as fast as codes of `bits`, so that those can share one copy of a kernel.
constexpr int dot_range(int) { return 8; }

// Sums the products of a tile of unsigned codes below 2^Bits and four signed activations, for each of 16 rows.
// `sum` is complete after the call of `add` that has Last set. Each code counts as code - kBias.
template <int Bits>
struct Dot {
  static constexpr int kBias = 0;
  static constexpr int kBestRun = 1;  // How many calls between two that have Last set make full use of the hardware.
  using Operand = I32;
  static Operand operand(I32 codes) { return codes; }

  template <int Step, bool Last>
  void add(const Operand& codes, I32 activations) {
    add_products(sum, codes, activations[0]);
  }
  I32 sum;
};

constexpr int kWordAccumulators = 2;

// Sums the products of a tile of signed codes, stored with kBias added, and four 16-bit words, for each of 16 rows.
// It takes two calls of `add`, between which each layer divides the work as it likes. `total` counts the bias too.
struct WordDot {
  static constexpr uint8_t kBias = 128;
  // 16 words of up to 127 * 257, each four in 8 bytes that only `add` reads.
  static NS_OUT_OF_LINE void store_words(void* to, I32 a) {
    int16_t words[16];
    for (int i = 0; i < 16; ++i) words[i] = static_cast<int16_t>(a[i]);
    memcpy(to, words, sizeof words);
  }
  template <int Half>
  static I32 operand(I32 codes) {
    return codes >> 16 * Half;
  }

  void start(uint32_t value) { sum = splat_int(value); }
  template <int Half>
  NS_OUT_OF_LINE void add(const I32& codes, const uint8_t* words) {
    for (int j = 0; j < 2; ++j) {
      const uint32_t word = from_bytes<int16_t>(words, 2 * Half + j);
      for (int i = 0; i < 4; ++i) sum.part[i] += (codes.part[i] >> 8 * j & 255) * word;
    }
  }
  I32 total() const { return sum; }
  I32 sum;
};

#undef NS_EACH_LANE
#undef NS_EACH_PART
#undef NS_OUT_OF_LINE

}  // namespace nspeed::NS_ISA
