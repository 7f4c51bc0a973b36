#include "kernels/attention.h"

#include "kernels/attention_int8.h"

namespace nspeed::NS_ISA {

void add_attention(Kernels& kernels) {
  kernels.attention_in_integers = {cache_store_int8, round_query, attend_span_int8};
#ifndef NS_BASE  // A set that builds on another adds only integer instructions.
  kernels.attention_in_floats = {cache_store, nullptr, attend_span};
  kernels.merge_states = merge_states;
#endif
}

}  // namespace nspeed::NS_ISA
