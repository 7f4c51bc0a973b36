// Runs every kernel of the named instruction sets on seeded inputs, and requires the scalar path's bits.
// On Arm the scalar path has FMAs too, so nothing may differ. The Python tests check the scalar path itself.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "check.h"
#include "dispatch.h"
#include "kv_cache.h"
#include "quantizer/rounding.h"
#include "weight.h"

namespace nspeed::amx_model {
Kernels kernels();
}

namespace {

using namespace nspeed;
using Floats = std::vector<float>;

struct Case {
  std::string name;
  std::function<Floats(const Kernels&)> run;
};

Floats random_floats(size_t count, unsigned seed, float spread = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, spread);
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// The first `finite` bytes of each `period` lack bit 6, so floats of any width there are finite and below 2.
std::vector<uint8_t> random_bytes(size_t count, size_t period, size_t finite, bool extreme) {
  std::mt19937 random(static_cast<unsigned>(count));
  std::vector<uint8_t> bytes(count);
  for (size_t i = 0; i < count; ++i) bytes[i] = i % period < finite ? random() & 0xbf : extreme ? 255 : random();
  return bytes;
}

// The product of each of several runs of tokens, and then the last row of the weight.
Floats multiply(const Kernels& kernels, const Weight& weight, bool extreme) {
  const int tokens = 41, columns = weight.columns, panels = divide_up(weight.rows, kLanes);
  Floats x = random_floats(tokens * columns, 1), values(tokens * round_up(columns, kInt8Slab), NAN), results;
  for (size_t i = 0; extreme && i < x.size(); ++i) x[i] = i / columns % 2 ? 127.f : -127.f;
  std::vector<GroupStats> stats(tokens * divide_up(columns, kLanes));
  Operand operand = {weight.compute, tokens, activation_group(weight), values.data(), stats.data()};
  operand.headroom = weight.rounding.headroom;
  const Arithmetic& arithmetic = kernels.arithmetic[static_cast<int>(weight.compute)];
  for (int t = 0; t < tokens; ++t) arithmetic.prepare(&x[t * columns], columns, operand, t, nullptr);
  for (const int count : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, tokens}) {
    for (int first = 0; first < panels; first += kBlockPanels) {
      const Panels block = {first, std::min(kBlockPanels, panels - first)};
      Floats out(count * kBlockRows, NAN);
      arithmetic.matmul(weight, block, operand, tokens - count, count, out.data());
      for (auto row = out.begin(); row != out.end(); row += kBlockRows) {
        results.insert(results.end(), row, row + block.count * kLanes);
      }
    }
  }
  results.resize(results.size() + columns);
  kernels.weight_row(weight, weight.rows - 1, &results[results.size() - columns]);
  return results;
}

void add_tiled(std::vector<Case>& cases, const Coding& coding, Number scales, Compute compute, int columns,
               bool extreme = false) {
  const std::string name = "matmul of " + std::to_string(coding.bits) + " bits, group " + std::to_string(coding.group);
  cases.push_back({name, [=](const Kernels& kernels) {
                     Weight weight = tiled_layout(70, columns, scales, compute, coding);
                     const size_t period = weight.panel_bytes;
                     const auto bytes = random_bytes(5 * period, period, weight.sub_codes_at, extreme);
                     weight.data = bytes.data();
                     return multiply(kernels, weight, extreme);
                   }});
}

void add_matmuls(std::vector<Case>& cases) {
  Floats table;
  for (int code = 0; code < 16; ++code) table.push_back(static_cast<float>(code * code - 110));
  for (const Compute compute : {Compute::kInt8, Compute::kF32}) {
    for (int bits = 2; bits <= 8; ++bits) {
      const Offset offset = static_cast<Offset>(bits % 3);
      const Coding coding = {bits, CodeMap::kLinear, 1 << (bits - 1), {}, 16 << bits % 5, offset, 0, 0};
      add_tiled(cases, coding, Number::kF16, compute, 250 + 13 * bits);
      if (compute == Compute::kInt8) add_tiled(cases, coding, Number::kF16, compute, 128, true);
    }
    for (int bits = 2; bits <= 5; ++bits) {
      Floats levels;
      for (int code = 0; code < 1 << bits; ++code)
        levels.push_back(static_cast<float>((code * 37 % 64 - 32) * (bits / 5 + 1)));
      for (const int group : {32, 0}) {
        add_tiled(cases, {bits, CodeMap::kTrellis, 0, levels, group, Offset::kNone, 0, 0}, Number::kF16, compute,
                  group ? 300 : 256);
      }
    }
    add_tiled(cases, {4, CodeMap::kLinear, 8, {}, 0, Offset::kNone, 0, 0}, Number::kF32, compute, 200);
    add_tiled(cases, {4, CodeMap::kTable, 0, table, 32, Offset::kNone, 0, 0}, Number::kE8M0, compute, 72);
    add_tiled(cases, {4, CodeMap::kLinear, 0, {}, 32, Offset::kFloat, 6, 0}, Number::kF16, compute, 300);
    add_tiled(cases, {6, CodeMap::kLinear, 32, {}, 16, Offset::kNone, 8, 128}, Number::kBF16, compute, 256);
  }
  for (const auto& [index_bits, is_signed] : {std::pair(12, false), {0, true}, {8, true}, {12, true}, {16, true}}) {
    std::vector<uint32_t> points(index_bits == 12 ? 4096 : index_bits ? 256 : 0);
    std::generate(points.begin(), points.end(), std::mt19937(1));
    Floats levels;
    const int largest = (1 << (grid_value_bits(index_bits, is_signed) - 1)) - 1;
    for (int code = 0; code < 16; ++code) levels.push_back(static_cast<float>(largest * (2 * code - 15) / 15));
    const auto grid = std::make_shared<GridPoints>(GridPoints{points, index_bits, is_signed});
    for (const int group : {16, 32}) {
      Coding coding = {4, CodeMap::kTable, 0, levels, group, Offset::kNone, 4, 0, Factors::kHalves, 0.25f, grid};
      if (!index_bits) coding.group *= 4, coding.sub_bits = 0;
      add_tiled(cases, coding, Number::kF16, Compute::kInt8, 384);
    }
  }
  for (const CodeMap map : {CodeMap::kE4M3, CodeMap::kE5M2}) {
    add_tiled(cases, {8, map, 0, {}, 32, Offset::kNone, 0, 0}, Number::kF16, Compute::kF32, 100);
  }
  for (const auto& [number, compute] : {std::pair(Number::kF32, Compute::kF16), std::pair(Number::kF16, Compute::kBF16),
                                        std::pair(Number::kBF16, Compute::kF32)}) {
    cases.push_back({"plain matmul", [number = number, compute = compute](const Kernels& kernels) {
                       const auto bytes = random_bytes(70 * 83 * (number == Number::kF32 ? 4 : 2), 1, 1, false);
                       return multiply(kernels, plain_weight(bytes.data(), bytes.size(), 70, 83, number, compute),
                                       false);
                     }});
  }
}

// Queries that end in the second span, in tiles of every height.
Floats attend(const Kernels& kernels, CacheType type, int dim, bool plain, bool latent) {
  constexpr int kTokens = kSpanTokens + 41, kQueries = 11;
  KvCache cache(type);
  HeadCache head = cache.claim(1, dim, plain ? dim : dim / 2, 0, latent);
  const AttentionKernels& attention = kernels.attention(head.type);
  std::vector<uint8_t*> pages;
  while (pages.size() * kPageTokens < kTokens) pages.push_back(cache.page(cache.add_page(false), false));
  head.block_table = pages.data();
  Floats rows = random_floats((kTokens + 1) * dim, 2);
  Floats queries = random_floats(kQueries * dim, 3, 0.3f);
  for (int q = 0; q < kQueries && attention.round_query; ++q) attention.round_query(&queries[q * dim], dim);
  if (!plain) rows[(kTokens - 10) * dim] = 1e6f;  // Too large for f16, so its key and its value get a scale.
  for (int t = 0; t < kTokens; ++t) attention.cache_store(head, t, &rows[t * dim], &rows[(t + 1) * dim]);
  constexpr int kReach = 20;
  const Floats bias = random_floats(2 * (kReach + kLanes) + 1, 4);
  KeyRange key_ranges[kQueries];
  for (int q = 0; q < kQueries; ++q) {
    const int stop = kTokens - 3 * (kQueries - 1 - q);
    key_ranges[q] = plain
                        ? KeyRange{0, stop, 0}
                        : KeyRange{stop - 100, stop, 0.01f * static_cast<float>(q), &bias[kReach + kLanes], stop - 50};
  }
  const int width = head.padded_dim + kStateExtra;
  Floats results;
  for (const int count : {1, 2, 3, 4, kQueries}) {
    Floats first(count * width), second(count * width);
    const Queries tile = {queries.data(), key_ranges, count, plain ? 0.f : 3.f, kReach};
    attention.attend_span(head, 0, tile, first.data());
    attention.attend_span(head, 1, tile, second.data());
    kernels.merge_states(first.data(), second.data(), count, head.padded_dim);
    results.insert(results.end(), first.begin(), first.end());
  }
  return results;
}

Floats transform_rows(const Kernels& kernels, int width, Activation activation) {
  Floats x = random_floats(2 * width, 4, 8), other = random_floats(2 * width, 5), out(3 * width);
  const bool odd = static_cast<int>(activation) % 2;
  const Rows rows = {other.data(), width};
  kernels.combine({{x.data(), width}, {other.data(), 0}, activation, rows, rows, {out.data(), width}, 5.f, 0.7f}, 2,
                  width);
  kernels.normalize({other.data(), odd ? x.data() : nullptr, 1e-5f, odd}, x.data(), width, &out[2 * width]);
  kernels.rotate({width / 2, odd}, other.data(), out.data());
  return out;
}

Floats recur(const Kernels& kernels, int width) {
  constexpr int kTokens = 5, kSize = 3;
  Floats x = random_floats(kTokens * width, 6), step = random_floats(kTokens * width, 7, 8);
  Floats bc = random_floats(2 * kTokens * kSize, 8), rates = random_floats(round_up(width, kLanes) * kSize, 9);
  for (float& rate : rates) rate = -std::fabs(rate);
  Floats state = random_floats(rates.size(), 10), out((kTokens + 1) * width);
  const Rows b = {bc.data(), 2 * kSize}, c = {&bc[kSize], 2 * kSize};
  kernels.scan(
      {{x.data(), width}, {step.data(), width}, b, c, {out.data(), width}, kSize, rates.data(), x.data(), state.data()},
      kTokens, width);
  const float* const rows[] = {&x[0], &x[width], &x[2 * width]};
  kernels.convolve(rows, 3, {step.data(), width}, Activation::kSilu, width, &out[kTokens * width]);
  out.insert(out.end(), state.begin(), state.end());
  return out;
}

// More tokens than one block of the kernel takes.
Floats scan_head(const Kernels& kernels, int key_dim, int value_dim, bool delta) {
  constexpr int kTokens = 19;
  Floats q = random_floats(kTokens * key_dim, 6), k = random_floats(kTokens * key_dim, 7);
  Floats v = random_floats(kTokens * value_dim, 8), gates = random_floats(2 * kTokens, 9, 8), out(v.size());
  const Floats before = random_floats(round_up(value_dim, kLanes) * key_dim, 10);
  Floats after(before.size(), NAN);
  const Rows step = {&gates[0], 2}, strength = {&gates[1], 2}, values = {v.data(), value_dim};
  const Rows queries = {q.data(), key_dim}, keys = {k.data(), key_dim}, outputs = {out.data(), value_dim};
  const HeadScan head = {queries,   keys,  values, step,          outputs,     key_dim,
                         value_dim, -0.1f, 0.5f,   before.data(), after.data()};
  delta ? kernels.delta_rule(head, strength, 1e-6f, kTokens) : kernels.ssd(head, 0.7f, kTokens);
  out.insert(out.end(), after.begin(), after.end());
  return out;
}

Floats transform_input(const Kernels& kernels, int hadamard, bool reorder) {
  const int width = hadamard ? 3 * hadamard : 37;
  const Floats x = random_floats(width, 11), scales = random_floats(width, 12);
  std::vector<int32_t> order(width);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(13));
  Floats out(width, NAN);
  kernels.transform({reorder ? order.data() : nullptr, scales.data(), hadamard}, x.data(), width, out.data());
  return out;
}

// All tokens are rounded within the first one's ranges, so some values are cut off.
Floats multiply_within(const Kernels& kernels, int bits, Scope scope, bool asymmetric) {
  constexpr int kTokens = 3, kColumns = 300;
  const Coding coding = {bits, CodeMap::kLinear, 1 << (bits - 1), {}, 32, static_cast<Offset>(bits % 3), 0, 0};
  Weight weight = tiled_layout(kBlockRows, kColumns, Number::kF16, Compute::kInt8, coding);
  const auto bytes = random_bytes(kBlockPanels * weight.panel_bytes, weight.panel_bytes, weight.sub_codes_at, false);
  weight.data = bytes.data();
  const Floats sums = set_rounding(weight, kernels, scope, asymmetric, {}), x = random_floats(kTokens * kColumns, 14);
  Floats values(x.size()), offsets(x.size()), out(kTokens * kBlockRows);
  std::vector<GroupStats> stats(x.size());
  std::vector<Range> ranges(kColumns);
  Operand operand = {weight.compute, kTokens, coding.group, values.data(), stats.data(), activation_block(weight)};
  if (asymmetric) operand.offsets = offsets.data();
  kernels.find_ranges(x.data(), kColumns, operand.block, ranges.data());
  for (int t = 0; t < kTokens; ++t) kernels.round_within(&x[t * kColumns], kColumns, ranges.data(), operand, t);
  const Panels panels = {0, kBlockPanels};
  kernels.arithmetic[static_cast<int>(weight.compute)].matmul(weight, panels, operand, 0, kTokens, out.data());
  if (asymmetric) kernels.add_offsets(weight, panels, operand, 0, kTokens, out.data());
  return out;
}

void add_inputs(std::vector<Case>& cases) {
  for (const bool flag : {false, true}) {
    for (const int size : {0, 16, 32, 64, 128, 256}) {
      cases.push_back({"input transform", [=](const Kernels& k) { return transform_input(k, size, flag); }});
    }
    for (int bits = 2; bits <= 8; ++bits) {
      const Scope scope = bits % 2 ? Scope::kTensor : Scope::kBlock;
      cases.push_back({"input rounding", [=](const Kernels& k) { return multiply_within(k, bits, scope, flag); }});
    }
  }
}

std::shared_ptr<ByteMatrix> random_byte_matrix(const Kernels& kernels, int rows, int columns, float spread) {
  const auto matrix = std::make_shared<ByteMatrix>(kernels, rows, columns);
  const Floats values = random_floats(rows * columns, 21, spread);
  for (int row = 0; row < rows; row += kDepth) matrix->set(row / kDepth, &values[row * columns], columns, nullptr, {});
  return matrix;
}

Floats gram(const Kernels& kernels) {
  constexpr int kWidth = 85;
  Floats out(kWidth * kWidth);
  random_byte_matrix(kernels, 300, kWidth, 1)->gram_tile(0, 0, 0.5f, out.data());
  return out;
}

// The scales, zero points and codes of 3 bits, with error feedback over two blocks.
Floats round_weights(const Kernels& kernels, CodeMap map, Offset offset, Number scale) {
  constexpr int kRows = 21, kColumns = 300, kGroup = 64, kGroups = divide_up(kColumns, kGroup);
  Floats values = random_floats(map == CodeMap::kTrellis ? 32 : 8, 22, 9);
  for (float& value : values) value = std::rint(value);
  std::vector<int> ring(kLanes);
  std::iota(ring.rbegin(), ring.rend(), 0);
  const Codebook book = make_codebook(map, offset, scale, 3, 4, 65504, values, 2, ring);
  Feedback feedback = {std::vector<int32_t>(kColumns),
                       Floats(kColumns, 1),
                       Floats(kGroups, 0.5f),
                       random_floats(2 * kDepth * kDepth, 23, 0.02f),
                       {nullptr, random_byte_matrix(kernels, kDepth, kColumns - kDepth, 0.02f)}};
  std::iota(feedback.order.begin(), feedback.order.end(), 0);
  const Floats weights = random_floats(kRows * kColumns, 24);
  std::vector<uint8_t> codes(weights.size());
  Floats out(2 * kRows * kGroups);
  round_rows(kernels, {book,
                       {5, 0.8f, 9, 20, 2},
                       kGroup,
                       kGroup,
                       &feedback,
                       nullptr,
                       kRows,
                       kColumns,
                       weights.data(),
                       codes.data(),
                       out.data(),
                       &out[kRows * kGroups]});
  out.insert(out.end(), codes.begin(), codes.end());
  return out;
}

void add_quantizer(std::vector<Case>& cases) {
  cases.push_back({"Gram matrix", gram});
  for (const Number scale : {Number::kF32, Number::kF16, Number::kBF16, Number::kE8M0}) {
    for (const CodeMap map : {CodeMap::kLinear, CodeMap::kTable, CodeMap::kTrellis}) {
      const Offset offset = map == CodeMap::kLinear && scale == Number::kF16 ? Offset::kZeroPoint : Offset::kNone;
      cases.push_back({"weight rounding", [=](const Kernels& k) { return round_weights(k, map, offset, scale); }});
    }
  }
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  add_quantizer(cases);
  add_matmuls(cases);
  add_inputs(cases);
  for (int type = 0; type <= static_cast<int>(CacheType::kRotatedInt8); ++type) {
    for (const int dim : {7, 80, 160}) {
      for (const int kind : {0, 1, 2}) {
        cases.push_back({"attention", [=](const Kernels& k) {
                           return attend(k, static_cast<CacheType>(type), dim, kind == 0, kind == 2);
                         }});
      }
    }
  }
  for (int kind = 0; kind <= static_cast<int>(Activation::kClamp); ++kind) {
    for (const int width : {5, 64, 203}) {
      cases.push_back(
          {"rows", [=](const Kernels& k) { return transform_rows(k, width, static_cast<Activation>(kind)); }});
    }
  }
  for (const int width : {5, 64, 203})
    cases.push_back({"recurrence", [=](const Kernels& k) { return recur(k, width); }});
  for (const int key_dim : {3, 22, 128}) {
    cases.push_back({"delta rule", [=](const Kernels& k) { return scan_head(k, key_dim, 150 - key_dim, true); }});
    cases.push_back({"Mamba-2", [=](const Kernels& k) { return scan_head(k, key_dim, 150 - key_dim, false); }});
  }
  return cases;
}

bool agree(const Floats& found, const Floats& expected) {
  for (const float value : expected) {
    if (!std::isfinite(value)) return false;  // Two NaNs would agree, and show nothing.
  }
  return found.size() == expected.size() && !std::memcmp(found.data(), expected.data(), found.size() * sizeof(float));
}

}  // namespace

int main(int argc, char** argv) {
  std::printf("This CPU runs:");
  for (const std::string& isa : available_isas()) std::printf(" %s", isa.c_str());
  std::printf("\n");
  if (argc == 1) return 0;
  const std::vector<Case> cases = all_cases();
  int failures = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    const Floats expected = cases[i].run(kernels_for("scalar"));
    for (const std::string& isa : std::vector<std::string>(argv + 1, argv + argc)) {
      if (agree(cases[i].run(isa == "amx_model" ? amx_model::kernels() : kernels_for(isa)), expected)) continue;
      std::printf("%s differs in case %zu: %s\n", isa.c_str(), i, cases[i].name.c_str());
      ++failures;
    }
  }
  std::printf("%zu cases, %d failures\n", cases.size(), failures);
  return failures != 0;
}
