#include "weight.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "check.h"

namespace nspeed {
namespace {

constexpr int kWholeRowShift = 30;

Weight with_shape(const uint8_t* data, int rows, int columns, Number number, Compute compute) {
  require(rows > 0 && rows <= kMaxWidth && columns > 0 && columns <= kMaxWidth, "a weight's shape is out of range");
  Weight weight{};
  weight.data = data;
  weight.rows = rows;
  weight.columns = columns;
  weight.number = number;
  weight.compute = compute;
  return weight;
}

void set_trellis(Weight& weight, const Coding& coding) {
  require(coding.bits <= 5 && coding.table.size() == 1u << coding.bits, "a trellis has 2 to 5 bits, and a full table");
  require(coding.bias == 0 && coding.offset == Offset::kNone && coding.sub_bits == 0, "a trellis has only scales");
  const int bits = trellis_value_bits(coding.bits), codes = 1 << coding.bits;
  weight.bias = 1 << (bits - 1);
  const int mirror = (1 << bits) - 1;
  for (int code = 0; code < codes; ++code) {
    const float byte = coding.table[code] + static_cast<float>(weight.bias);
    require(byte >= 0 && byte < 1 << bits && byte == std::rint(byte), "a trellis's value is out of range");
    // Where 16 entries have room for both, the mirror image follows the table. Otherwise the kernels start from it.
    weight.byte_table[code] = static_cast<uint8_t>(byte);
    weight.byte_table[codes < 16 ? codes + code : code] = static_cast<uint8_t>(static_cast<int>(byte) ^ mirror);
  }
  if (weight.compute == Compute::kInt8) weight.rounding.headroom = bits;
}

void set_grid(Weight& weight, const Coding& coding) {
  const auto& [points, index_bits, is_signed] = *coding.grid;
  require(index_bits == 12 || (is_signed && (index_bits == 0 || index_bits == 8 || index_bits == 16)),
          "no kernel reads such a grid");
  require(points.size() == (index_bits == 12 ? 4096u : index_bits ? 256u : 0u), "a grid needs a point for each index");
  require(index_bits ? coding.group == 16 || coding.group == 32 : coding.group >= kGridInputs,
          "no kernel reads a grid in such groups");
  require(weight.columns % std::max(coding.group, kGridInputs) == 0, "a grid's rows are whole groups");
  require(weight.compute == Compute::kInt8 && coding.offset == Offset::kNone, "a grid has int8 compute and no offsets");
  weight.map = CodeMap::kGrid;
  weight.grid = {points.data(), index_bits, is_signed};
  weight.unit_bytes = grid_bytes(index_bits, is_signed) * kLanes / kGridInputs;
  weight.bias = 1 << (grid_value_bits(index_bits, is_signed) - 1);
  for (int code = 0; code < 16; ++code) {
    require(std::abs(weight.table[code]) < weight.bias, "a grid's value is out of range");
    weight.byte_table[code] = static_cast<uint8_t>(weight.table[code] + weight.bias);
  }
}

void set_codes(Weight& weight, const Coding& coding) {
  require(coding.bits >= 2 && coding.bits <= 8, "codes take 2 to 8 bits");
  require(coding.bias >= 0 && coding.bias < 1 << coding.bits, "the bias is not one of the codes");
  require(!coding.grid || coding.map == CodeMap::kTable, "a grid needs a table");
  weight.bits = coding.bits;
  weight.unit_bytes = 32 * coding.bits;
  weight.map = coding.map;
  weight.bias = coding.bias;
  if (coding.map == CodeMap::kE4M3 || coding.map == CodeMap::kE5M2) {
    require(coding.bits == 8 && weight.compute != Compute::kInt8, "fp8 codes take 8 bits and float compute");
  }
  if (coding.map == CodeMap::kTrellis) return set_trellis(weight, coding);
  if (coding.map != CodeMap::kTable) return;
  require(coding.bits == 4 && coding.table.size() == 16, "a table has 16 entries");
  for (int code = 0; code < 16; ++code) {
    const float value = weight.table[code] = coding.table[code];
    if (weight.compute != Compute::kInt8) continue;
    require(std::abs(value) <= 127 && value == std::rint(value), "int8 compute needs a table of bytes");
    weight.byte_table[code] = static_cast<uint8_t>(value + 128);
  }
  if (coding.grid) set_grid(weight, coding);
}

void set_groups(Weight& weight, const Coding& coding) {
  const int group = coding.group;
  require(group == 0 || (group >= kLanes && (group & (group - 1)) == 0), "a group is a power of two from 16");
  require(coding.offset != Offset::kZeroPoint || coding.map == CodeMap::kLinear, "zero points need linear codes");
  if (coding.sub_bits != 0) {
    require(coding.sub_bits >= 4 && coding.sub_bits <= 8, "group factors take 4 to 8 bits");
    require((group == 16 || group == 32) && coding.offset != Offset::kZeroPoint, "two levels need groups of 16 or 32");
    require(coding.factors == Factors::kLinear || coding.offset == Offset::kNone, "offsets need linear factors");
  }
  weight.group_shift = group ? __builtin_ctz(group) : kWholeRowShift;
  weight.offset = coding.offset;
  weight.sub_bits = coding.sub_bits;
  weight.sub_bias = coding.sub_bias;
  weight.factors = coding.factors;
  weight.sub_step = coding.sub_step;
}

void set_layout(Weight& weight) {
  const size_t columns = weight.columns;
  const size_t scales = divide_up(columns, weight.sub_bits ? kSuperGroup : 1 << weight.group_shift);
  const size_t offset_bytes =
      weight.offset == Offset::kFloat ? number_bytes(weight.number) : weight.offset != Offset::kNone;
  const size_t factors = scales * (kSuperGroup >> weight.group_shift) * (weight.offset == Offset::kNone ? 1 : 2);
  weight.offsets_at = scales * kLanes * number_bytes(weight.number);
  weight.sub_codes_at = round_up(weight.offsets_at + scales * kLanes * offset_bytes, 32);
  weight.codes_at = weight.sub_codes_at + divide_up(factors, kLanes) * 32 * weight.sub_bits;
  weight.panel_bytes = weight.codes_at + divide_up(columns, kLanes) * weight.unit_bytes;
}

}  // namespace

Weight plain_weight(const uint8_t* data, size_t bytes, int rows, int columns, Number number, Compute compute) {
  const Weight weight = with_shape(data, rows, columns, number, compute);
  require(number != Number::kE8M0 && compute != Compute::kInt8, "plain weights are floats, computed as floats");
  require(bytes == static_cast<size_t>(rows) * number_bytes(number) * columns,
          "a weight's size does not fit its shape");
  return weight;
}

Weight tiled_layout(int rows, int columns, Number scales, Compute compute, const Coding& coding) {
  Weight weight = with_shape(nullptr, rows, columns, scales, compute);
  set_codes(weight, coding);
  set_groups(weight, coding);
  set_layout(weight);
  return weight;
}

Weight tiled_weight(const uint8_t* data, size_t bytes, int rows, int columns, Number scales, Compute compute,
                    const Coding& coding) {
  Weight weight = tiled_layout(rows, columns, scales, compute, coding);
  weight.data = data;
  require(bytes == weight.panel_bytes * divide_up(rows, kLanes), "a weight's size does not fit its shape and format");
  return weight;
}

Weight weight_rows(const Weight& weight, int first, int count) {
  require(first >= 0 && first % kLanes == 0 && count > 0 && count <= weight.rows - first, "a weight has no such rows");
  const size_t row = first, plain_row_bytes = static_cast<size_t>(weight.columns) * number_bytes(weight.number);
  Weight part = weight;
  part.rows = count;
  part.data += weight.bits ? row / kLanes * weight.panel_bytes : row * plain_row_bytes;
  if (part.rounding.sums) part.rounding.sums += row * divide_up(weight.columns, activation_block(weight));
  return part;
}

void set_transform(Weight& weight, const InputTransform& transform) {
  const auto& [order, scales, size] = transform;
  const size_t width = weight.columns;
  require((order.empty() || order.size() == width) && (scales.empty() || scales.size() == width),
          "a transform does not fit its weight");
  for (const int32_t index : order) require(index >= 0 && index < weight.columns, "an order names no input");
  require(size == 0 || (size >= kLanes && (size & (size - 1)) == 0 && weight.columns % size == 0),
          "a Hadamard size is a power of two from 16 that divides the width");
  weight.transform = {order.empty() ? nullptr : order.data(), scales.empty() ? nullptr : scales.data(), size};
}

void leave_headroom(Weight& weight) {
  require(weight.map == CodeMap::kLinear && (weight.bits == 6 || weight.bits == 7), "no trellis has these values");
  if (weight.compute == Compute::kInt8 && has_plain_rounding(weight)) weight.rounding.headroom = weight.bits;
}

std::vector<float> set_rounding(Weight& weight, const Kernels& kernels, Scope scope, bool asymmetric, Range range) {
  require(weight.compute == Compute::kInt8, "only int8 compute rounds its input in other ways");
  require(weight.map != CodeMap::kGrid, "a grid's input is rounded only in the default way");
  require(std::isfinite(range.high - range.low), "a range of inputs is not finite");
  weight.rounding = {scope, asymmetric, {std::min(range.low, 0.f), std::max(range.high, 0.f)}, nullptr, 0};
  if (!asymmetric) return {};
  const int panels = divide_up(weight.rows, kLanes), block = activation_block(weight);
  const size_t each = static_cast<size_t>(divide_up(weight.columns, block)) * kLanes;
  std::vector<float> sums(panels * each);
  for (int p = 0; p < panels; ++p) kernels.sum_blocks(weight, p, activation_group(weight), block, &sums[p * each]);
  weight.rounding.sums = sums.data();
  return sums;
}

int activation_group(const Weight& weight) {
  return weight.compute == Compute::kInt8 ? std::min(1 << weight.group_shift, kInt8Slab) : kFloatSlab;
}

int activation_block(const Weight& weight) {
  const Scope scope = weight.rounding.scope;
  return scope == Scope::kTokenBlock || scope == Scope::kBlock ? activation_group(weight) : weight.columns;
}

bool take_same_input(const Weight& a, const Weight& b) {
  const auto input = [](const Weight& w) {
    return std::tuple(w.compute, activation_group(w), w.transform.order, w.transform.scales, w.transform.hadamard,
                      w.rounding.scope, w.rounding.asymmetric, w.rounding.range.low, w.rounding.range.high,
                      w.rounding.headroom);
  };
  return input(a) == input(b);
}

}  // namespace nspeed
