// The sums of a weight's values, which inputs with a zero point need (quantize_activations.h).
#pragma once

#include "kernels/int8_blocks.h"

namespace nspeed::NS_ISA {

// The product with inputs of 1, block by block. It has no FMAs, so every instruction set gives the same bits.
inline void sum_blocks(const Weight& w, int panel, int group, int block, float* sums) {
  static constexpr int8_t kOnes[8] = {1, 1, 1, 1};
  for_each_block(w, {panel, 1}, group, [&](const Int8Block& codes, const ByteCodes& bytes) NS_LAMBDA {
    for (int k = codes.start, run = 0; k < codes.stop; k += group, ++run) {
      const int count = lesser(group, w.columns - k);
      const uint8_t* const tiles = bytes.panels[0] + (k - codes.start) * kLanes;
      Dot<8> dot;
      dot.sum = splat_int(count * (Dot<8>::kBias - codes.bias));
      for (int i = 0; i < count; i += 4) {
        dot.add<0, true>(Dot<8>::operand(load_int(tiles + i * kLanes)), splat_four(kOnes + 4 - lesser(count - i, 4)));
      }
      F32 sum = to_float(dot.sum) * load(codes.groups[0].scales[run]);
      if (codes.has_offset) sum = sum + splat(static_cast<float>(count)) * load(codes.groups[0].offsets[run]);
      float* const out = sums + k / block * kLanes;
      store(out, k % block ? load(out) + sum : sum);
    }
  });
}

}  // namespace nspeed::NS_ISA
