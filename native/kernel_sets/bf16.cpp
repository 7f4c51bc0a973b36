#include "kernels/matmul_bf16.h"

namespace nspeed::NS_ISA {

void add_bf16(Kernels& kernels) { kernels.in(Compute::kBF16) = {prepare_bf16, bf16_matmul}; }

}  // namespace nspeed::NS_ISA
