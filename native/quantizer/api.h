// The border between the quantizer's loops and its kernels. It is plain data only, as kernels/api.h is.
//
// Weights are held as strips. A strip is [input][16 lanes], and each lane is one row of the matrix.
#pragma once

#include "kernels/api.h"

namespace nspeed {

constexpr int kDepth = 256;  // The terms of an int8 product that share a scale, and the inputs in a block of GPTQ.
constexpr int kRun = 8;      // The inputs that get their feedback in one product, before they are rounded one by one.
constexpr int kTrellisCells = 512;  // Halves of a step, from -128 steps on.

// kDepth x 16 floats, rounded to int8 with a scale for each of the 16.
struct alignas(64) ByteBlock {
  int8_t codes[kDepth / 4][kLanes][4];
  float scales[kLanes];
  uint32_t starts[kLanes];  // What a sum starts from, to take off the bias of the other operand.
};

// Some panels of a matrix of [depth][panel] blocks.
struct ByteBlocks {
  const ByteBlock* first;
  ptrdiff_t stride;
  int panels;
};

// Strips that lie `stride` floats apart.
struct Strips {
  float* data;
  ptrdiff_t stride;
};

// The values that a format's codes and scales can have.
struct Codebook {
  CodeMap map;
  int bits, bias;
  Offset offset;
  Number scale;
  float largest_scale;
  float values[256];  // Of each code.

  // A table's or fp8's distinct values in rising order, their codes, and the border below each but the first.
  int levels;
  float level_values[256], level_codes[256], borders[256];

  // For each cell: twice the nearest value in each of the four subsets, as signed bytes. And the nearest code, given
  // the path bits of the second predecessor, the first, and the row itself, in that order from bit 0.
  uint32_t cell_values[kTrellisCells];
  uint8_t cell_codes[kTrellisCells][8];
  int ring[kLanes];  // A panel's rows, in the order of the trellis.
};

// Which scales to try for a group.
struct ScaleSearch {
  int tries;
  // Of the scale that just holds the group's extremes. For a trellis, of the one that suits a Gaussian of its RMS.
  float least_ratio;
  // A trellis, in steps: the RMS that it suits, the size from which it clips, and its squared error below that.
  float rms, reach, error;
};

// The scale, the zero point and the offset of each lane of a strip.
struct LaneScales {
  float scale[kLanes], zero[kLanes], offset[kLanes];
};

// One input of consecutive strips. Each of `weights` is replaced by its error.
struct Column {
  Strips wanted, weights;
  const LaneScales* scales;  // One for each strip.
  uint8_t* codes;            // With the layout of `weights`.
};

struct Quantizer {
  // Rounds `count` rows of 16 floats. The rest of the block is zeros.
  void (*round_block)(const float* x, ptrdiff_t stride, int count, ByteBlock& block);
  // Adds the product of column i of `a` and panel p of `b`, `depth` blocks long, to input i of strip p.
  // With `triangle`, panels of `a` before p may be left out.
  void (*multiply)(ByteBlocks a, ByteBlocks b, int depth, bool triangle, Strips out);
  // Writes 16 x 16 floats transposed.
  void (*transpose)(const float* from, ptrdiff_t from_stride, float* to, ptrdiff_t to_stride);
  // Adds the square of factor * x[i] to sums[i].
  void (*add_squares)(const float* x, int width, float factor, float* sums);

  // Input k of the rows goes to `places[k]` of the strip, and back. A null row is missing.
  void (*fill_strip)(const float* const* rows, const int32_t* places, int width, float* strip);
  void (*empty_strip)(const uint8_t* strip, const int32_t* places, int width, uint8_t* const* rows);

  // `lower` has rows of kDepth floats. Adds lower[i][j] * errors[j], for j < count, to out[i], for i < kRun.
  void (*feed)(const float* lower, const float* errors, int count, float* out);
  // wanted = weight + feedback + lower[j] * errors[j], for j < count, where the weight follows those errors.
  void (*gather)(const float* lower, int count, Strips errors, Strips feedback, int strips, float* wanted);
  // moves = inverse(lower) * feedback, and targets = weights + moves. `moves` has room for whole runs.
  void (*solve)(const float* lower, const float* feedback, const float* weights, int count, float* moves,
                float* targets);

  // `costs` weighs each input's squared error. Feedback will add `widening` times that error to the mean square.
  void (*find_scales)(const Codebook& book, const ScaleSearch& search, const float* strip, const float* costs,
                      int count, float widening, LaneScales& found);
  void (*round_column)(const Codebook& book, const Column& column, int strips);
  // Strip r holds place r of the rings of 16 panels. `missing` is [place][lane], and infinite for a missing row.
  void (*round_rings)(const Codebook& book, const Column& column, const float* missing);
};

}  // namespace nspeed
