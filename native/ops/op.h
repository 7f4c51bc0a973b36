// What an op sees of a step, and what the executor asks of an op.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "check.h"
#include "kernels/api.h"
#include "memory_layout.h"

namespace nspeed {

// A run of columns in one of the plan's buffers.
struct View {
  int buffer, offset, width;
};

// Where to copy the recurrent state after the first `tokens` of a sequence's new tokens.
struct StateSnapshot {
  int tokens;
  float* state;
};

// The new tokens of one sequence, which are consecutive rows of the step.
struct SequenceInput {
  int first_row, tokens;
  int past;                                       // Tokens already in its cache.
  int embedding_width;                            // 0 unless it brings its own embeddings.
  std::vector<uint8_t*> block_table;              // Its pages of the KV cache, in order.
  std::vector<uint8_t*> window_block_table = {};  // Null before the widest window.
  const float* state = nullptr;                   // The recurrent state so far. Null at a sequence's start.
  std::vector<StateSnapshot> snapshots = {};      // In order. The first may be `state` itself.
  const float* replay = nullptr;                  // A log, whose first `replayed` tokens come after `state`.
  int replayed = 0;
  float* log = nullptr;                           // For the tokens after the last snapshot.
  std::vector<uint8_t*> source_block_table = {};  // The encoder's, for cross-attention.
  int source_length = 0;
  Rows extras = {};    // If not null, a row for each token, as wide as their stride.
  int pool_start = 0;  // The first token that is pooled.
};

// Up to a page of one sequence's rows: the unit of attention work.
struct Chunk {
  const SequenceInput* sequence;
  int first_row, tokens, position;
};

// The indices that `embed` can look up for a row: its token, its position, one of the attention mask's position axes,
// or one of its coordinates, as in M-RoPE.
constexpr int kTokenIndex = 0, kPositionIndex = 1, kFirstAxis = 2, kAxes = 2;
constexpr int kFirstCoordinate = kFirstAxis + kAxes, kCoordinates = 3;

struct Step {
  const Kernels& kernels;
  int threads;
  std::vector<SequenceInput> sequences = {};
  std::vector<Chunk> chunks = {};
  std::vector<Chunk> source_chunks = {};    // These may span several sequences with the same source, as beams are.
  std::vector<Chunk> selected_chunks = {};  // Their rows are numbered among the selected ones.
  std::vector<int> tokens = {}, positions = {}, final_lengths = {};  // One per row.
  std::vector<int> firsts = {}, stops = {};                          // The attention mask, as a key range per row.
  std::vector<int> span_stops = {};                 // As `stops`, for layers in which a span's tokens see each other.
  std::vector<int> coordinates[kCoordinates] = {};  // One per row.
  std::vector<int> axes[kAxes] = {};                // One per row, if every request brings them.
  std::vector<int> selected = {};                   // The rows whose logits are wanted.
  std::vector<const float*> embeddings = {};        // One per row: null, or what stands in for its token's embedding.
  std::vector<Rows> buffers = {};
  Rows hidden = {};           // If not null, it gets the head's input for each selected row.
  uint8_t* shared = nullptr;  // Scratch memory that passes data from one stage of an op to the next.

  Rows at(const View& view, int row = 0, int column = 0) const {
    const Rows& buffer = buffers[view.buffer];
    return {buffer.data + row * buffer.stride + view.offset + column, buffer.stride};
  }
  Rows at(const std::optional<View>& view, int row = 0, int column = 0) const {
    return view ? at(*view, row, column) : Rows{};
  }
};

struct Worker {
  uint8_t* scratch;
  bool fresh;  // True on a thread's first call in a stage; the scratch memory keeps its contents until the stage ends.
};

// What an op needs for one step. Its stages run in turn, with all tasks of one done before the next starts.
struct Work {
  static constexpr int kStages = 8;
  int tasks[kStages] = {};
  Layout shared = {}, worker = {};  // Of `Step::shared`, and of each thread's `Worker::scratch`.
};

class Op {
 public:
  virtual ~Op() = default;
  // Every view that it reads or writes, for the executor to check.
  virtual std::vector<View> views() const = 0;
  // Called before each step, alone. It throws if the step cannot run; `run` must not.
  virtual Work plan(const Step& step, int rows) = 0;
  virtual void run(const Step& step, int stage, int begin, int end, const Worker& worker) const = 0;
};

// activation(x) * scale
struct ScaledActivation {
  Activation activation;
  float limit, scale;

  void set(Combine& operands) const {
    operands.activation = activation;
    operands.limit = limit;
    operands.scale = scale;
  }
};

struct NormWeights {
  std::vector<float> weight, bias;
  float eps;
  bool center;
  int head_dim = 0;  // If not 0, each run of this many columns is normalised by itself.

  void check(int width) const {
    const size_t size = width;
    require(weight.size() == size && (bias.empty() || bias.size() == size), "a norm does not fit its input");
    require(head_dim == 0 || (head_dim > 0 && width % head_dim == 0), "a norm does not fit its heads");
  }
  Norm operands(int column) const { return {&weight[column], bias.empty() ? nullptr : &bias[column], eps, center}; }
  void apply(const Kernels& kernels, const float* x, float* out) const {
    const int width = static_cast<int>(weight.size()), run = head_dim ? head_dim : width;
    for (int at = 0; at < width; at += run) kernels.normalize(operands(at), x + at, run, out + at);
  }
};

}  // namespace nspeed
