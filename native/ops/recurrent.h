// Recurrent ops, which carry a state from token to token. Each reserves its room in `states`.
#pragma once

#include <memory>

#include "ops/op.h"
#include "recurrent_states.h"

namespace nspeed {

// The last `taps` rows of x side by side, the oldest first. Rows before the sequence's start are zeros.
std::unique_ptr<Op> make_unfold(View x, int taps, States& states, View out);

// A causal convolution of each channel by itself. `weights` is [channel][tap], and `bias` may be empty.
std::unique_ptr<Op> make_conv(View x, const std::vector<float>& weights, const std::vector<float>& bias,
                              Activation activation, States& states, View out);

// Mamba's selective scan. `rates` is [channel][b.width], and `skip` has one number for each channel.
std::unique_ptr<Op> make_scan(View x, View step, View b, View c, const std::vector<float>& rates,
                              std::vector<float> skip, States& states, View out);

// Value head h uses key head h % key_heads if `tiled`. Otherwise neighbouring value heads share one.
struct ScanHeads {
  std::vector<float> rates, step_bias;  // One for each value head.
  int key_heads;
  bool tiled;
};

// Gated DeltaNet's recurrence. `step` and `strength` have one column for each value head.
std::unique_ptr<Op> make_delta_rule(View q, View k, View v, View step, View strength, ScanHeads heads, float eps,
                                    States& states, View out);

// Mamba-2's recurrence. Its groups are the key heads, and `step` and `skip` have one number for each head of x.
std::unique_ptr<Op> make_ssd(View x, View step, View b, View c, ScanHeads heads, std::vector<float> skip,
                             States& states, View out);

}  // namespace nspeed
