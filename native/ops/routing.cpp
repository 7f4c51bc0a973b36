#include "ops/routing.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>

#include "check.h"

namespace nspeed {
namespace {

// With the longest step, the number of slots times the width of a slab still fits an int.
constexpr int kMostUsed = 256;
constexpr float kTaken = -INFINITY;

// The first of the largest.
int largest(const float* values, int count) {
  return static_cast<int>(std::max_element(values, values + count) - values);
}

void score(const float* logits, int experts, bool sigmoid, float* scores) {
  if (sigmoid) {
    std::transform(logits, logits + experts, scores, [](float logit) { return 1 / (1 + std::exp(-logit)); });
    return;
  }
  const float top = logits[largest(logits, experts)];
  float total = 0;
  for (int i = 0; i < experts; ++i) total += scores[i] = std::exp(logits[i] - top);
  for (int i = 0; i < experts; ++i) scores[i] /= total;
}

// Rules out the experts of all but the best groups.
void keep_best_groups(const Routing& routing, int experts, float* merits, float* spare) {
  const int size = experts / routing.groups;
  float *const totals = spare, *const copy = spare + experts;
  std::copy_n(merits, experts, copy);
  for (int group = 0; group < routing.groups; ++group) {
    totals[group] = 0;
    for (int i = 0; i < routing.group_top; ++i) {
      float& best = copy[group * size + largest(copy + group * size, size)];
      totals[group] += best;
      best = kTaken;
    }
  }
  for (int i = 0; i < routing.groups_used; ++i) totals[largest(totals, routing.groups)] = kTaken;
  for (int group = 0; group < routing.groups; ++group) {
    if (totals[group] != kTaken) std::fill_n(merits + group * size, size, kTaken);
  }
}

}  // namespace

void Routing::check(int experts) const {
  require(groups > 0 && experts % groups == 0 && groups_used > 0 && groups_used <= groups && group_top > 0 &&
              group_top <= experts / groups,
          "the experts do not fit their groups");
  require(used > 0 && used <= std::min(kMostUsed, experts / groups * groups_used), "a token asks for too many experts");
  for (const std::vector<float>* values : {&bias, &logit_bias, &scales}) {
    require(values->empty() || values->size() == static_cast<size_t>(experts), "a router's bias or scale does not fit");
  }
}

void Routing::choose(const float* logits, int experts, float* spare, Choice* choices) const {
  float *const scores = spare, *const merits = spare + experts;
  if (!logit_bias.empty()) {
    std::transform(logits, logits + experts, logit_bias.begin(), merits, std::plus<>());
    logits = merits;
  }
  score(logits, experts, sigmoid, scores);
  for (int i = 0; i < experts; ++i) {
    // Even a NaN must rank above kTaken, or an expert would be chosen twice.
    merits[i] = std::max(-FLT_MAX, bias.empty() ? scores[i] : scores[i] + bias[i]);
  }
  if (groups_used < groups) keep_best_groups(*this, experts, merits, spare + 2 * experts);
  float total = 1e-20f;  // Sigmoids can all be zero.
  for (int i = 0; i < used; ++i) {
    const int expert = largest(merits, experts);
    merits[expert] = kTaken;
    choices[i] = {expert, scores[expert], 0};
    total += scores[expert];
  }
  for (int i = 0; i < used; ++i) {
    choices[i].weight = (normalize ? choices[i].weight / total : choices[i].weight) * scale;
    if (!scales.empty()) choices[i].weight *= scales[choices[i].expert];
  }
}

int group_by_expert(Choice* choices, int tokens, int used, int experts, int* spare, Slot* slots, Run* runs) {
  int* const next = spare;
  std::fill_n(next, experts, 0);
  for (int i = 0; i < tokens * used; ++i) ++next[choices[i].expert];
  int run_count = 0;
  for (int expert = 0, at = 0; expert < experts; ++expert) {
    int left = next[expert];
    next[expert] = at;
    for (int parts = divide_up(left, kRunSlots); parts > 0; --parts) {
      const int count = divide_up(left, parts);
      runs[run_count++] = {expert, at, count};
      at += count;
      left -= count;
    }
  }
  for (int i = 0; i < tokens * used; ++i) {
    choices[i].slot = next[choices[i].expert]++;
    slots[choices[i].slot] = {i / used, choices[i].weight};
  }
  return run_count;
}

}  // namespace nspeed
