#include "kernels/rows.h"

#include "kernels/recurrent.h"

namespace nspeed::NS_ISA {

void add_rows(Kernels& kernels) {
  kernels.normalize = normalize;
  kernels.combine = combine;
  kernels.rotate = rotate;
  kernels.convolve = convolve;
  kernels.scan = scan;
  kernels.delta_rule = delta_rule;
  kernels.ssd = ssd;
  for (Arithmetic& arithmetic : kernels.arithmetic) arithmetic.prepare = prepare_floats;
  kernels.in(Compute::kInt8).prepare = prepare_int8;
}

}  // namespace nspeed::NS_ISA
