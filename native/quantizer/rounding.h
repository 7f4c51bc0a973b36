// Rounds rows of a matrix, with or without GPTQ's error feedback. nspeed/quantize/gptq.py has the mathematics.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "quantizer/byte_matrix.h"

namespace nspeed {

// `values` has each code's value. For a trellis, those are the codes with their states, and `ring` is a panel's order.
Codebook make_codebook(CodeMap map, Offset offset, Number scale, int bits, int bias, float largest_scale,
                       const std::vector<float>& values, int path_bit, const std::vector<int>& ring);

// A factored Hessian. Its inputs are counted in the order of their rounding.
struct Feedback {
  std::vector<int32_t> order;   // Spans stay whole in it, and a short one is the last.
  std::vector<float> costs;     // Of each input.
  std::vector<float> widening;  // Of each span.
  std::vector<float> lower;     // [input][kDepth]: the blocks on the diagonal of U^T, in whole blocks.
  // For each of those, the part of U above it, as far up as that is not zero. It is null if there is none.
  std::vector<std::shared_ptr<const ByteMatrix>> upper;
};

// Finds the scales of a span elsewhere. It gets the span's first column and its best unrounded weights, as
// [rows][columns of the span], and writes the scale and the float offset of each group, as [rows][groups of the span].
using ScaleFinder = std::function<void(int first, int count, const float* targets, float* scales, float* offsets)>;

struct RoundingJob {
  const Codebook& book;
  ScaleSearch search;
  int span, group;  // The inputs that share a stored scale, and those that share a scale.
  const Feedback* feedback;
  ScaleFinder finder;  // May be empty, if a span is one group.

  int rows, columns;
  const float* weights;
  uint8_t* codes;
  float *scales, *zeros;  // [rows][spans]
};

void round_rows(const Kernels& kernels, const RoundingJob& job);

}  // namespace nspeed
