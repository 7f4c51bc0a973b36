// The kernels of the instruction set NS_BASE, with this layer's int8 dot product.
#include "kernels/matmul_int8.h"
#include "kernels/probes.h"

namespace nspeed::NS_BASE {
Kernels kernels();
}

namespace nspeed::NS_ISA {

Kernels kernels() {
  Kernels all = NS_BASE::kernels();
  all.arithmetic[static_cast<int>(Compute::kInt8)].matmul = int8_matmul;
  all.multiply_bytes = multiply_bytes;
  return all;
}

}  // namespace nspeed::NS_ISA
