// The kernels of the instruction set NS_BASE, with int8 products on AMX tiles.
#include "kernels/matmul_amx.h"

namespace nspeed::NS_BASE {
Kernels kernels();
}

namespace nspeed::NS_ISA {

Kernels kernels() {
  Kernels all = NS_BASE::kernels();
  few_token_matmul = all.arithmetic[static_cast<int>(Compute::kInt8)].matmul;
  all.arithmetic[static_cast<int>(Compute::kInt8)].matmul = amx_matmul;
  return all;
}

}  // namespace nspeed::NS_ISA
