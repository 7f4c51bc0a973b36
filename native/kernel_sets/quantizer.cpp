#include "quantizer/feedback.h"
#include "quantizer/viterbi.h"

namespace nspeed::NS_ISA {

void add_quantizer(Kernels& kernels) {
  static constexpr Quantizer kTable = {
      round_block, multiply_blocks, transpose_square, add_squares,  fill_strip, empty_strip, feed,
      gather,      solve,           find_scales,      round_column, round_rings};
  kernels.quantizer = &kTable;
}

}  // namespace nspeed::NS_ISA
