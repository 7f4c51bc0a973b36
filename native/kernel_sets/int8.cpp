#include "kernels/int8_sums.h"
#include "kernels/matmul_int8.h"
#include "kernels/probes.h"

namespace nspeed::NS_ISA {

void add_int8(Kernels& kernels) {
  kernels.in(Compute::kInt8).matmul = int8_matmul;
  kernels.sum_blocks = sum_blocks;
  kernels.read_memory = read_memory;
  kernels.multiply_bytes = multiply_bytes;
}

}  // namespace nspeed::NS_ISA
