#include "kernels/matmul_i8mm.h"

namespace nspeed::NS_ISA {

void add_i8mm(Kernels& kernels) {
  few_token_matmul = kernels.in(Compute::kInt8).matmul;
  kernels.in(Compute::kInt8).matmul = i8mm_matmul;
}

}  // namespace nspeed::NS_ISA
