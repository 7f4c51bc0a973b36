// Headroom in int8 activations, which lets the values of a trellis, or 7-bit codes, multiply as fast as narrower codes.
//
// AVX2 adds a run of products in 16 bits before it widens them: for 4-bit codes, a run of 32 inputs. A trellis's values
// take 6 or 7 bits, and at worst would overflow a run four times as short. But few runs come near the worst, so a
// group's scale grows just enough that none of its runs can overflow. Every instruction set does so, to give the same
// bits.
#pragma once

#include "kernels/support.h"

namespace nspeed::NS_ISA {

// The codes whose runs those of values with `bits` can then be as long as.
constexpr int bits_with_headroom(int bits) { return bits - 2; }

// The least scale that leaves headroom in a group of `count` inputs, for values of `bits`.
NS_INLINE float scale_with_headroom(const float* x, int count, int bits) {
  const int run = 512 >> bits_with_headroom(bits);
  const F32 zero = splat(0.f);
  // A 16-bit sum takes the first two of every four inputs, or the last two.
  const auto per_sum = [](F32 a) NS_LAMBDA {
    a = a + swap_lanes<8>(a);
    a = a + swap_lanes<4>(a);
    return a + swap_lanes<1>(a);
  };
  F32 largest = zero;
  for (int start = 0; start < count; start += run) {
    // Values are stored from 0 up, so the inputs of one sign bound the sum.
    F32 positive = zero, negative = zero;
    for (int i = start; i < lesser(start + run, count); i += kLanes) {
      const F32 shares = load_some(x + i, count - i) * splat(1.f / 16);  // Their sum cannot overflow.
      positive = positive + max(shares, zero);
      negative = negative - min(shares, zero);
    }
    largest = max(largest, max(per_sum(positive), per_sum(negative)));
  }
  // Rounding adds up to a half to each of a sum's run / 2 inputs.
  return reduce_max(largest) / (static_cast<float>(INT16_MAX / ((1 << bits) - 1) - run / 4) / 16);
}

}  // namespace nspeed::NS_ISA
