// A mixture of experts (MoE) of gated MLPs: each token goes through the few that its router chooses.
#pragma once

#include <memory>

#include "ops/all_gather.h"
#include "ops/routing.h"
#include "ops/stack.h"

namespace nspeed {

struct Mixture {
  Weight router;  // A row per expert.
  Routing routing;
  Stack gate, up, down;
  Activation activation;
  // If given, gate and up are this rank's rows of each expert, and down reads the results of all ranks.
  std::optional<Division> inner = {};
};

// out = the weighted sum of down(activation(gate(norm(x))) * up(norm(x))) over the chosen experts, + addend
std::unique_ptr<Op> make_experts(View x, std::optional<NormWeights> norm, Mixture mixture, std::optional<View> addend,
                                 View out);

}  // namespace nspeed
