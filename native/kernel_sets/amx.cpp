#include "kernels/matmul_amx.h"

namespace nspeed::NS_ISA {

void add_amx(Kernels& kernels) {
  few_token_matmul = kernels.in(Compute::kInt8).matmul;
  kernels.in(Compute::kInt8).matmul = amx_matmul;
}

}  // namespace nspeed::NS_ISA
