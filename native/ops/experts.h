// A mixture of experts (MoE) of MLPs: each token goes through the few that its router chooses.
#pragma once

#include <memory>

#include "ops/all_gather.h"
#include "ops/routing.h"
#include "ops/stack.h"

namespace nspeed {

// With g = min(gate, limit), an expert's inner value is activation(alpha g) / alpha * (clamp(up, limit) + up_offset).
struct Gating {
  float limit, alpha, up_offset;
};

struct Mixture {
  Weight router;  // A row per expert.
  Routing routing;
  Stack gate;  // The matrix before the activation.
  std::optional<Stack> up;
  Stack down;
  Activation activation;
  // If given, gate and up are this rank's rows of each expert, and down reads the results of all ranks.
  std::optional<Division> inner = {};
  std::optional<View> router_input = {};                            // What the router reads in place of norm(x).
  std::vector<float> gate_bias = {}, up_bias = {}, down_bias = {};  // Each has a row per expert, or is empty.
  std::optional<Gating> gating = {};
};

// out = the weighted sum of down(activation(gate(norm(x))) * up(norm(x))) over the chosen experts, + addend
std::unique_ptr<Op> make_experts(View x, std::optional<NormWeights> norm, Mixture mixture, std::optional<View> addend,
                                 View out);

}  // namespace nspeed
