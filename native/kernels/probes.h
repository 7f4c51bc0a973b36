// Loops that do nothing but read or multiply, to measure the limits that the kernels are held against.
#pragma once

#include "kernels/support.h"

namespace nspeed::NS_ISA {

inline uint32_t checksum(I32 a) {
  uint32_t lanes[kLanes], total = 0;
  store(lanes, a);
  for (const uint32_t lane : lanes) total += lane;
  return total;
}

inline uint32_t read_memory(const uint8_t* data, size_t bytes, int streams, bool ahead) {
  I32 sum = splat_int(0);
  with_constant<1, 8>(streams, [&](auto count) NS_LAMBDA {
    const size_t length = bytes / count.value / kCacheLine * kCacheLine;
    for (size_t at = 0; at < length; at += kCacheLine) {
      NS_UNROLL for (int stream = 0; stream < decltype(count)::value; ++stream) {
        if (ahead) prefetch(data + stream * length + at, 1024);
        sum = sum + load_int(data + stream * length + at);
      }
    }
  });
  return checksum(sum);
}

// The dot products of 4-bit codes, with as many independent sums as the matmul has.
inline double multiply_bytes(int repeats) {
  constexpr int kSteps = 8;
  static volatile uint32_t seed = 0x01020304;  // Volatile, so that nothing is computed ahead or left out.
  Dot<4> dots[kIntAccumulators];
  NS_UNROLL for (auto& dot : dots) dot.sum = splat_int(seed);
  const auto codes = Dot<4>::operand(splat_int(seed));
  uint32_t inputs[kSteps * kIntAccumulators];
  for (uint32_t& input : inputs) input = seed;
  for (int i = 0; i < repeats; ++i) {
    // Not volatile, since each would then pass through an integer register, which is slower than the products.
    const uint32_t* const from = opaque(inputs);
    repeat<kSteps>([&](auto step) NS_LAMBDA {
      repeat<kIntAccumulators>([&](auto sum) NS_LAMBDA {
        // Without a fused dot product, equal operands would be multiplied only once.
        const I32 activations = splat_int(from[step.value * kIntAccumulators + (kIntAccumulators < 8 ? sum.value : 0)]);
        dots[sum.value].template add<decltype(step)::value, decltype(step)::value + 1 == kSteps>(codes, activations);
      });
    });
  }
  I32 total = splat_int(0);
  repeat<kIntAccumulators>([&](auto sum) NS_LAMBDA { total = total + dots[sum.value].sum; });
  [[maybe_unused]] const volatile uint32_t sink = checksum(total);
  return 2.0 * 64 * kSteps * kIntAccumulators * repeats;
}

}  // namespace nspeed::NS_ISA
