// Every kernel, compiled once per vector layer. NS_ISA names the namespace, and NS_ISA_HEADER the layer.
#include "kernels/attention.h"
#include "kernels/matmul_float.h"
#include "kernels/matmul_int8.h"
#include "kernels/probes.h"
#include "kernels/rows.h"

namespace nspeed::NS_ISA {

Kernels kernels() {
  Kernels all;
  all.normalize = normalize;
  all.combine = combine;
  all.rotate = rotate;
  all.weight_row = weight_row;
  for (Arithmetic& arithmetic : all.arithmetic) arithmetic = {prepare_floats, float_matmul};
  all.arithmetic[static_cast<int>(Compute::kInt8)] = {prepare_int8, int8_matmul};
  all.cache_store = cache_store;
  all.attend_span = attend_span;
  all.merge_state = merge_state;
  all.read_memory = read_memory;
  all.multiply_bytes = multiply_bytes;
  return all;
}

}  // namespace nspeed::NS_ISA
