// Compiled once per instruction set, with NS_ISA naming its namespace and NS_ISA_HEADER its vector layer.
#include "kernels/attention.h"
#include "kernels/matmul_float.h"
#include "kernels/matmul_int8.h"
#include "kernels/probes.h"
#include "kernels/rows.h"

namespace nspeed::NS_ISA {

static void matmul(const Weight& weight, int block, const Operand& x, int first, int count, float* out) {
  for (int i = 0; i < count * kBlockRows; i += kLanes) store(out + i, splat(0.f));
  if (weight.compute == Compute::kInt8) return int8_matmul(weight, block, x, first, count, out);
  float_matmul(weight, block, x, first, count, out);
}

extern const Kernels kKernels = {
    kName,  normalize,   combine,     rotate,      weight_row,  prepare,
    matmul, cache_store, attend_span, merge_state, read_memory, multiply_bytes,
};

}  // namespace nspeed::NS_ISA
