// Which experts each token goes to, and the order in which the experts then see their tokens.
#pragma once

#include <vector>

namespace nspeed {

struct Choice {
  int expert;
  float weight;
  int slot;  // Set by `group_by_expert`.
};

struct Routing {
  int used;
  bool sigmoid;    // Or else softmax.
  bool normalize;  // The chosen experts' scores are divided by their sum.
  float scale;
  // Only experts of the best `groups_used` groups are chosen. A group counts as the sum of its `group_top` best.
  int groups, groups_used, group_top;
  std::vector<float> bias;             // Added to the scores for the choice alone. May be empty.
  std::vector<float> logit_bias = {};  // Added to the router's logits. May be empty.
  std::vector<float> scales = {};      // A further factor on each expert's weight. May be empty.

  void check(int experts) const;
  // Writes `used` choices. `spare` holds kSpareFloats per expert.
  void choose(const float* logits, int experts, float* spare, Choice* choices) const;
  static constexpr int kSpareFloats = 4;
};

// One token at one expert. Slots are ordered by expert, then token.
struct Slot {
  int token;
  float weight;
};

// Consecutive slots of one expert.
struct Run {
  int expert, first, count;
};

// The sums of a run's block stay in the L2 cache.
constexpr int kRunSlots = 258;

// Fills `slots` and `runs`, and returns the number of runs. `spare` holds an int per expert.
int group_by_expert(Choice* choices, int tokens, int used, int experts, int* spare, Slot* slots, Run* runs);

}  // namespace nspeed
