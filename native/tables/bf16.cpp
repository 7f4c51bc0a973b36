// The kernels of the instruction set NS_BASE, with bf16 products in hardware.
#include "kernels/matmul_bf16.h"

namespace nspeed::NS_BASE {
Kernels kernels();
}

namespace nspeed::NS_ISA {

Kernels kernels() {
  Kernels all = NS_BASE::kernels();
  all.arithmetic[static_cast<int>(Compute::kBF16)] = {prepare_bf16, bf16_matmul};
  return all;
}

}  // namespace nspeed::NS_ISA
