// The border between the ops and the kernels. It is plain data only, since kernels are compiled per instruction set.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace nspeed {

constexpr int kLanes = 16;       // Floats in a vector, rows in a panel of weights, and inputs in a unit of codes.
constexpr int kBlockPanels = 4;  // One call of a matmul kernel computes up to this many panels.
constexpr int kBlockRows = kBlockPanels * kLanes;
constexpr int kSuperGroup = 256;  // Inputs that share the outer scale of a two-level format.
constexpr int kInt8Slab = 128;    // The widest group of int8 activations that shares a scale.
constexpr int kFloatSlab = 64;    // 64 rows x 64 inputs of decoded weights take 16 kB, half of an L1 cache.
constexpr int kPageTokens = 32;   // Tokens in a page of the KV cache.
constexpr int kSpanTokens = 256;  // Attention is computed per span of positions, and the spans are merged in order.
constexpr int kMaxHeadDim = 1024;

enum class Number { kF32, kF16, kBF16, kE8M0 };
enum class CacheType { kF32, kF16, kBF16, kInt8, kE5M2, kRotatedInt8 };
enum class Compute { kInt8, kF32, kF16, kBF16 };
enum class CodeMap { kLinear, kTable, kE4M3, kE5M2, kTrellis, kGrid };
enum class Factors {
  kLinear,
  kHalves,
  kE4M3
};  // A code c stands for c - sub_bias, for c + 1/2, or for that fp8 number.
enum class Offset { kNone, kZeroPoint, kFloat };
enum class Activation { kNone, kGelu, kGeluTanh, kQuickGelu, kRelu, kRelu2, kSilu, kSigmoid, kTanh, kSoftcap, kClamp };

// Which int8 activations share a scale. kBlock and kTensor span the tokens that one sequence has in a step.
enum class Scope { kTokenBlock, kToken, kBlock, kTensor, kStatic };

// Always inlined, as `Kernels::in` is.
__attribute__((always_inline)) constexpr int number_bytes(Number number) {
  return number == Number::kF32 ? 4 : number == Number::kE8M0 ? 1 : 2;
}
__attribute__((always_inline)) constexpr int cached_bytes(CacheType type) {
  return type == CacheType::kF32 ? 4 : type == CacheType::kF16 || type == CacheType::kBF16 ? 2 : 1;
}
// The size of a key's or a value's scale: a float for int8, and a power of two (E8M0) for f16 and fp8.
__attribute__((always_inline)) constexpr int cached_scale_bytes(CacheType type) {
  if (type == CacheType::kInt8 || type == CacheType::kRotatedInt8) return 4;
  return type == CacheType::kF16 || type == CacheType::kE5M2 ? 1 : 0;
}

// The width of the integers that trellis codes stand for.
__attribute__((always_inline)) constexpr int trellis_value_bits(int bits) { return bits < 5 ? 6 : 7; }

// Each 8 inputs have `index_bits` that pick their table codes from `points`: 8 or 12 for one point, 16 for two points
// of 4 codes, or 0 for codes of 0. If signed, the top bit of each code is stored apart.
struct Grid {
  const uint32_t* points;
  int index_bits;
  bool is_signed;
};
constexpr int kGridInputs = 32;  // A panel holds the indices and the signs of this many inputs together.
__attribute__((always_inline)) constexpr int grid_bytes(int index_bits, bool is_signed) {
  return (index_bits + 8 * is_signed) * kGridInputs * kLanes / 64;
}
// The width of the integers in a grid's table.
__attribute__((always_inline)) constexpr int grid_value_bits(int index_bits, bool is_signed) {
  return !is_signed ? 5 : index_bits == 0 ? 4 : index_bits == 16 ? 6 : 7;
}

// x' = H (x[order] * scales), where H is the orthonormal Hadamard matrix of each run of `hadamard` inputs.
// Each part may be null or 0.
struct Transform {
  const int32_t* order;
  const float* scales;
  int hadamard;
};

// The least and the greatest of some activations, widened to include 0.
struct Range {
  float low, high;
};

// How a weight's input is rounded to int8.
struct Rounding {
  Scope scope;
  bool asymmetric;
  Range range;        // Of kStatic.
  const float* sums;  // If asymmetric: of the weight's values in each block of inputs, as [panel][block][16 rows].
  int headroom;       // 0, or the bits of the values for which it leaves headroom (kernels/headroom.h).
};

// A matrix of [rows, columns], either plain numbers row by row or codes in tile order (docs/file-format.md).
struct Weight {
  const uint8_t* data;
  int rows, columns;
  Compute compute;
  Number number;  // The type of plain weights, or of the scales and float offsets.
  int bits;       // 0 for plain weights, which use none of the fields below.

  CodeMap map;
  int bias;  // A linear code, or the byte of a trellis or a grid, stands for itself - bias.
  float table[16];
  uint8_t byte_table[32];  // table + 128, for the int8 kernels; for a trellis or a grid, see weight.cpp.
  int group_shift;         // Input k is in group k >> group_shift.
  Offset offset;
  int sub_bits, sub_bias;  // With sub_bits, each group has an integer factor for its super-group's scale and offset.
  Factors factors;
  float sub_step;  // It multiplies each factor of a scale.
  Grid grid;

  // Byte positions within a panel, which starts with its scales.
  size_t offsets_at, sub_codes_at, codes_at, panel_bytes;
  int unit_bytes;  // Of the codes of 16 inputs.

  // How the input is transformed and rounded, for plain weights too. The matmul kernels read neither.
  Transform transform;
  Rounding rounding;
};

// Rows of floats; null stands for an absent operand, and stride 0 repeats one row.
struct Rows {
  float* data;
  ptrdiff_t stride;
};

// Up to kBlockPanels consecutive panels of a weight.
struct Panels {
  int first, count;
};

// The sums take the weights' bias and offset out of the inner loop.
struct GroupStats {
  float scale;
  int32_t sum;  // Of the group's codes.
  float total;  // scale * sum
};

// A matmul's input, cut into slabs of columns so that a tile of tokens is contiguous.
struct Operand {
  Compute compute;
  int rows, group;
  void* values;              // int8: [slab][rows][kInt8Slab]; else floats: [slab][rows][kFloatSlab]
  GroupStats* stats;         // int8: [group][rows]
  int block = 0;             // The inputs that share a range: a group, or all.
  float* offsets = nullptr;  // With zero points: [block][rows], what code 0 stands for.
  int headroom = 0;          // As in `Rounding`.
};

struct Norm {
  const float* weight;
  const float* bias;
  float eps;
  bool center;
};

// out = activation(x + bias) * scale * factor + addend
struct Combine {
  Rows x, bias;
  Activation activation;
  Rows factor, addend, out;
  float limit = 0;  // Of kSoftcap and kClamp.
  float scale = 1;
};

struct Rope {
  int pairs;
  bool interleaved;
};

// One KV head of one sequence. In a page, a head holds keys as [tile][dim][16 tokens], then values as [token][dim].
// In the types that have scales, one for each key and then one for each value follow. kRotatedInt8 orders the bytes of
// each part otherwise (kernels/attention_int8.h).
struct HeadCache {
  uint8_t* const* block_table;
  size_t offset, head_bytes;
  int key_dim, value_dim;
  int padded_dim;  // value_dim, in whole vectors.
  CacheType type;
  // Set for good once the layer stores a power of two other than 1. Until then attention skips them, which changes
  // no bit. Threads share it, so it is read and written atomically.
  bool* has_exponents;
  bool values_in_keys;  // Each value is the end of its key, as a latent is, and takes no room.
};

// One query's row of the attention mask: it attends to the positions [first, stop). `slope` is its ALiBi slope.
struct KeyRange {
  int first, stop;
  float slope;
  // A relative position bias. If not null, position p adds bias[p - position] to its score. See `reach`.
  const float* bias = nullptr;
  int position = 0;
};

// Each query has key_dim floats. Their key ranges all reach into the span, and neither end of them decreases.
struct Queries {
  const float* values;
  const KeyRange* key_ranges;
  int count;
  float softcap;  // 0 for none.
  int reach = 0;  // A bias is constant beyond this distance, and is stored up to kLanes further on both sides.
};

// Mamba's selective scan over consecutive tokens. With d = softplus(step), in each channel and for each n < size:
//   state[n] = exp(d * rates[n]) * state[n] + d * x * b[n],  out = skip * x + sum of state[n] * c[n]
// `rates` and `state` are [vector of channels][n][lane], in whole vectors.
struct Scan {
  Rows x, step, b, c, out;
  int size;
  const float *rates, *skip;
  float* state;
};

// One head whose state S is a matrix, over consecutive tokens. With d = softplus(step + step_bias), each token
// multiplies S by exp(rate * d), and then:
//   Mamba-2:    S += k v * d,  out = q S + skip * v
//   delta rule: S += k (v - k S) * sigmoid(strength),  out = q S / sqrt(key_dim),  with q and k scaled to length 1
// A state is [vector of value columns][key_dim][lane], in whole vectors. `before` may be `after`.
struct HeadScan {
  Rows q, k, v, step, out;
  int key_dim, value_dim;
  float rate, step_bias;
  const float* before;
  float* after;
};

// A row of online-softmax state is padded_dim unnormalised outputs, the largest score, and the sum of the weights.
constexpr int kStateExtra = kLanes;

// A matmul and the preparation of its input, which agree on the operand's layout.
struct Arithmetic {
  // Writes row `row` of the operand. For int8, `residual` (may be null, or x) gets what the rounding lost.
  void (*prepare)(const float* x, int width, const Operand& operand, int row, float* residual);
  // out[count][kBlockRows] = rows [first, first + count) of x, times the panels. Columns past theirs are undefined.
  void (*matmul)(const Weight& weight, Panels panels, const Operand& x, int first, int count, float* out);
};

// Attention in one kind of arithmetic, whose parts agree on the layout of the cache and of the queries.
struct AttentionKernels {
  void (*cache_store)(const HeadCache& cache, int position, const float* key, const float* value);
  void (*round_query)(float* query, int dim);  // In place. Null if queries stay as they are.
  void (*attend_span)(const HeadCache& cache, int span, const Queries& queries, float* states);
};

struct Quantizer;

struct Kernels {
  void (*normalize)(const Norm& norm, const float* x, int width, float* out);
  void (*combine)(const Combine& operands, int rows, int width);
  // `angles` holds the cosines, then the sines.
  void (*rotate)(const Rope& rope, const float* angles, float* head);
  void (*weight_row)(const Weight& weight, int row, float* out);

  // `out` may be x only if there is no order.
  void (*transform)(const Transform& transform, const float* x, int width, float* out);
  // One range for each `block` inputs.
  void (*find_ranges)(const float* x, int width, int block, Range* ranges);
  // Writes row `row` of an int8 operand. Values beyond their block's range are cut off.
  void (*round_within)(const float* x, int width, const Range* ranges, const Operand& operand, int row);
  // One panel of `Rounding::sums`.
  void (*sum_blocks)(const Weight& weight, int panel, int group, int block, float* sums);
  // Completes the `out` of a matmul whose operand has offsets.
  void (*add_offsets)(const Weight& weight, Panels panels, const Operand& x, int first, int count, float* out);

  Arithmetic arithmetic[4];
  // Always inlined, so that the linker has no copy to share between instruction sets.
  __attribute__((always_inline)) Arithmetic& in(Compute compute) { return arithmetic[static_cast<int>(compute)]; }

  AttentionKernels attention_in_floats, attention_in_integers;
  __attribute__((always_inline)) const AttentionKernels& attention(CacheType type) const {
    return type == CacheType::kRotatedInt8 ? attention_in_integers : attention_in_floats;
  }
  void (*merge_states)(float* states, const float* next, int count, int padded_dim);

  // out = activation(the sum of rows[i] * (row i of weights), plus row `taps` of weights)
  void (*convolve)(const float* const* rows, int taps, Rows weights, Activation activation, int width, float* out);
  void (*scan)(const Scan& operands, int rows, int width);
  void (*delta_rule)(const HeadScan& head, Rows strength, float eps, int rows);
  void (*ssd)(const HeadScan& head, float skip, int rows);

  const Quantizer* quantizer;  // The kernels that make a file.

  // Probes of the hardware's limits. The first returns a checksum, and the second its number of operations.
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams, bool prefetch);
  double (*multiply_bytes)(int repeats);
};

}  // namespace nspeed
