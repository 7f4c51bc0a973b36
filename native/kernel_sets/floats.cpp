#include "kernels/matmul_float.h"

namespace nspeed::NS_ISA {

void add_floats(Kernels& kernels) {
  kernels.weight_row = weight_row;
  kernels.in(Compute::kF32).matmul = kernels.in(Compute::kF16).matmul = kernels.in(Compute::kBF16).matmul =
      float_matmul;
}

}  // namespace nspeed::NS_ISA
