#include "kernels/quantize_activations.h"
#include "kernels/transform.h"

namespace nspeed::NS_ISA {

void add_inputs(Kernels& kernels) {
  kernels.transform = transform_row;
  kernels.find_ranges = find_ranges;
  kernels.round_within = round_within;
  kernels.add_offsets = add_offsets;
}

}  // namespace nspeed::NS_ISA
