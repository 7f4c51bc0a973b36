#include "kernels/attention.h"

namespace nspeed::NS_ISA {

void add_attention(Kernels& kernels) {
  kernels.cache_store = cache_store;
  kernels.attend_span = attend_span;
  kernels.merge_state = merge_state;
}

}  // namespace nspeed::NS_ISA
