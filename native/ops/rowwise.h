// Ops in which each row of the result needs only one row of the input.
#pragma once

#include <memory>

#include "ops/op.h"
#include "ops/row_steps.h"

namespace nspeed {

// An embedding lookup by one of each row's indices, such as kTokenIndex. The embeddings that a request brings stand in
// for its tokens' rows, unless the table is `ids_only`.
std::unique_ptr<Op> make_embed(const Weight& table, int index, View out, float factor, bool ids_only);

// Copies the rows that every request brings as its embeddings.
std::unique_ptr<Op> make_features(View out);

// Copies the columns from `start` on of a request's extras, or zeros if it brings none.
std::unique_ptr<Op> make_extras(int start, View out);

// Copies x, after the norm if there is one, to the step's hidden states when those are wanted.
std::unique_ptr<Op> make_hidden(View x, std::optional<NormWeights> norm);

// Copies the selected rows of x to the top of `out`.
std::unique_ptr<Op> make_select(View x, View out);

struct Frequencies {
  std::vector<float> normal;
  float magnitude;
  // RoPE. A sequence longer than `long_after` (if not 0) uses `long_ones`, or without them dynamic NTK scaling.
  int long_after;
  std::vector<float> long_ones;
  float dynamic_factor;
};

// Each frequency has its entry of `indices`, such as kPositionIndex.
std::unique_ptr<Op> make_rope_angles(Frequencies frequencies, std::vector<int> indices, View out);

std::unique_ptr<Op> make_row_steps(RowSteps steps);

// Cuts x off below and above.
void add_clip(RowSteps& steps, View x, float low, float high, View out);

void add_norm(RowSteps& steps, View x, NormWeights norm, View out);

// out = activation(x) * factor + addend
void add_elementwise(RowSteps& steps, View x, ScaledActivation activation, std::optional<View> factor,
                     std::optional<View> addend, View out);

// Copies the parts side by side.
void add_concat(RowSteps& steps, const std::vector<View>& parts, View out);

// `angles` has those of each of the `sections` in turn, and each section turns the next run of a head.
void add_rope(RowSteps& steps, View x, View angles, int head_dim, bool interleaved, int sections, View out);

}  // namespace nspeed
