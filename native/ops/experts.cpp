#include "ops/experts.h"

#include <algorithm>
#include <utility>

namespace nspeed {
namespace {

constexpr int kScoredTokens = 24;  // Per task of the router: four full tiles.
constexpr int kPreparedSlots = 16;
// A task of the last stage keeps a block of totals for this many tokens in the L2 cache.
constexpr int kMostSummedTokens = 1024;
constexpr int kLeastSummedTokens = 64;
constexpr int kTasksPerThread = 4;

// For a single token only the three products are stages. Each thread does the rest for itself, to save the barriers.
enum Stage { kScore, kChoose, kGroup, kGather, kExpand, kExchange, kPrepareHidden, kContract };

// Tokens are sorted by expert, so that each expert's matrices are read once, by the ordinary matmul kernels.
class Experts : public Op {
 public:
  Experts(View x, std::optional<NormWeights> norm, Mixture mixture, std::optional<View> addend, View out)
      : x_(x),
        out_(out),
        addend_(addend),
        norm_(std::move(norm)),
        m_(std::move(mixture)),
        experts_(m_.router.rows),
        used_(m_.routing.used),
        inner_(m_.gate.rows) {
    m_.routing.check(experts_);
    require(!shares_scales_between_tokens(m_.router), "the tokens of a router cannot share activation scales");
    if (norm_) norm_->check(x.width);
    require(m_.router.columns == m_.router_input.value_or(x).width && m_.gate.weight.columns == x.width &&
                up().weight.columns == x.width && up().rows == inner_ &&
                (!m_.inner || m_.inner->own_width() == inner_) &&
                m_.down.weight.columns == (m_.inner ? m_.inner->width() : inner_) && m_.down.rows == out.width &&
                addend.value_or(out).width == out.width,
            "the experts do not fit their input or output");
    const auto fits = [&](const std::vector<float>& bias, size_t width) {
      return bias.empty() || bias.size() == experts_ * width;
    };
    require(fits(m_.gate_bias, inner_) && fits(m_.up_bias, inner_) && fits(m_.down_bias, out.width),
            "an expert's bias does not fit");
    require(m_.up || (m_.up_bias.empty() && !m_.gating), "experts without a gate have a gate's settings");
  }

  std::vector<View> views() const override { return {x_, out_, addend_.value_or(out_), m_.router_input.value_or(x_)}; }

  Work plan(const Step& step, int rows) override {
    tokens_ = rows;
    slots_ = rows * used_;
    most_runs_ = std::min(slots_, experts_ + slots_ / kRunSlots);
    split(step.threads);
    const int later = is_single() ? 0 : 1;
    Work work = {{divide_up(rows, kScoredTokens) * divide_up(experts_, score_block_), later * rows, later, later * rows,
                  most_runs_ * divide_up(inner_, expand_block_), m_.inner ? 1 : 0,
                  later * divide_up(slots_, kPreparedSlots),
                  divide_up(rows, summed_tokens_) * divide_up(out_.width, contract_block_)}};
    lay_out(work);
    return work;
  }

  void run(const Step& step, int stage, int begin, int end, const Worker& worker) const override {
    const Scratch memory = {step, worker.scratch, is_single() ? worker.scratch : step.shared};
    if (stage == kExchange)
      return m_.inner->exchange(hidden(memory, 0), slots_, part<float>(step.shared, gathered_at_));
    if (is_single() && worker.fresh) catch_up(memory, stage);
    for (int task = begin; task < end; ++task) {
      switch (stage) {
        case kScore:
          score(memory, task);
          break;
        case kChoose:
          choose(memory, task);
          break;
        case kGroup:
          group(memory);
          break;
        case kGather:
          gather(memory, task);
          break;
        case kExpand:
          expand(memory, task);
          break;
        case kPrepareHidden:
          prepare_hidden(memory, task * kPreparedSlots, std::min((task + 1) * kPreparedSlots, slots_));
          break;
        default:
          contract(memory, task);
      }
    }
  }

 private:
  struct Scratch {
    const Step& step;
    uint8_t* own;
    uint8_t* tables;  // The choices, their order and the prepared inputs.
  };

  bool is_single() const { return tokens_ == 1; }
  const Stack& up() const { return m_.up ? *m_.up : m_.gate; }

  // Blocks are as wide as they can be while every thread gets several.
  void split(int threads) {
    const int wanted = threads == 1 ? 1 : kTasksPerThread * threads;
    const auto block = [wanted](int widest, int width, int parts) {
      if (divide_up(width, widest) >= divide_up(wanted, parts)) return widest;
      return divide_up(width, 2 * kLanes) >= divide_up(wanted, parts) ? 2 * kLanes : kLanes;
    };
    score_block_ = block(kBlockRows, experts_, divide_up(tokens_, kScoredTokens));
    expand_block_ = block(std::min(m_.gate.widest_block(), up().widest_block()), inner_, most_runs_);
    const int parts =
        std::max(divide_up(tokens_, kMostSummedTokens),
                 std::min(divide_up(wanted, divide_up(out_.width, kBlockRows)), tokens_ / kLeastSummedTokens));
    summed_tokens_ = divide_up(tokens_, parts);
    contract_block_ = block(m_.down.widest_block(), out_.width, parts);
  }

  void lay_out(Work& work) {
    Layout &shared = work.shared, &own = work.worker;
    logits_at_ = shared.add<float>(static_cast<size_t>(tokens_) * experts_);
    hidden_at_ = shared.add<float>(static_cast<size_t>(slots_) * inner_);
    if (m_.inner) {
      gathered_at_ = shared.add<float>(m_.inner->floats(slots_));
      joined_at_ = own.add<float>(m_.inner->width());
    }
    row_at_ = own.add<float>(x_.width);
    spare_at_ = own.add<float>(static_cast<size_t>(experts_) * Routing::kSpareFloats);
    sums_at_ = own.add<float>(kRunSlots * kBlockRows);
    more_sums_at_ = own.add<float>(std::max(kRunSlots, summed_tokens_) * kBlockRows);
    router_input_ = OperandSpace(own, own, m_.router, std::min(tokens_, kScoredTokens));
    Layout& tables = is_single() ? own : shared;
    choices_at_ = tables.add<Choice>(slots_);
    slots_at_ = tables.add<Slot>(slots_);
    runs_at_ = tables.add<Run>(most_runs_);
    run_count_at_ = tables.add<int>(1);
    const int inputs = is_single() ? 1 : slots_;  // A single token is the same input to all its experts.
    gate_input_ = OperandSpace(tables, own, m_.gate.weight, inputs);
    up_input_ = gate_input_.suits(up().weight) ? gate_input_ : OperandSpace(tables, own, up().weight, inputs);
    down_input_ = OperandSpace(tables, own, m_.down.weight, slots_);
  }

  void catch_up(const Scratch& memory, int stage) const {
    if (stage == kScore) return prepare_scored(memory, 0, 1);
    choose(memory, 0);
    group(memory);
    stage == kExpand ? gather(memory, 0) : prepare_hidden(memory, 0, slots_);
  }

  const float* input(const Scratch& memory, int token) const {
    const float* const row = memory.step.at(x_, token).data;
    if (!norm_) return row;
    norm_->apply(memory.step.kernels, row, part<float>(memory.own, row_at_));
    return part<float>(memory.own, row_at_);
  }
  float* logits(const Scratch& memory, size_t token) const {
    return part<float>(memory.step.shared, logits_at_) + token * experts_;
  }
  float* hidden(const Scratch& memory, size_t slot) const {
    return part<float>(memory.step.shared, hidden_at_) + slot * inner_;
  }
  const float* whole_hidden(const Scratch& memory, int slot) const {
    if (!m_.inner) return hidden(memory, slot);
    float* const row = part<float>(memory.own, joined_at_);
    m_.inner->read_row(part<float>(memory.step.shared, gathered_at_), slots_, slot, row);
    return row;
  }
  Choice* choices(const Scratch& memory, int token) const {
    return part<Choice>(memory.tables, choices_at_) + token * used_;
  }
  int& run_count(const Scratch& memory) const { return *part<int>(memory.tables, run_count_at_); }

  void prepare_scored(const Scratch& memory, int first, int count) const {
    for (int i = 0; i < count; ++i) {
      const float* const row =
          m_.router_input ? memory.step.at(m_.router_input, first + i).data : input(memory, first + i);
      router_input_.prepare(memory.step.kernels, row, memory.own, i, memory.own);
    }
  }

  void score(const Scratch& memory, int task) const {
    const int blocks = divide_up(experts_, score_block_);
    const int first = task / blocks * kScoredTokens, count = std::min(kScoredTokens, tokens_ - first);
    const int column = task % blocks * score_block_, width = std::min(score_block_, experts_ - column);
    if (!is_single()) prepare_scored(memory, first, count);
    const Rows sums = Stack{m_.router, 0, experts_, experts_}.multiply(memory.step.kernels, 0, column, width,
                                                                       router_input_.in(memory.own), 0, count,
                                                                       part<float>(memory.own, sums_at_));
    for (int i = 0; i < count; ++i) std::copy_n(sums.data + i * sums.stride, width, logits(memory, first + i) + column);
  }

  void choose(const Scratch& memory, int token) const {
    m_.routing.choose(logits(memory, token), experts_, part<float>(memory.own, spare_at_), choices(memory, token));
  }

  void group(const Scratch& memory) const {
    run_count(memory) = group_by_expert(choices(memory, 0), tokens_, used_, experts_, part<int>(memory.own, spare_at_),
                                        part<Slot>(memory.tables, slots_at_), part<Run>(memory.tables, runs_at_));
  }

  void gather(const Scratch& memory, int token) const {
    const float* const row = input(memory, token);
    const auto fill = [&](const OperandSpace& space) {
      const float* const values = space.transformed(memory.step.kernels, row, memory.own);
      for (int i = 0; i < (is_single() ? 1 : used_); ++i) {
        const int slot = is_single() ? 0 : choices(memory, token)[i].slot;
        space.round(memory.step.kernels, values, memory.tables, slot, memory.own);
      }
    };
    fill(gate_input_);
    if (!gate_input_.suits(up().weight)) fill(up_input_);
  }

  void expand(const Scratch& memory, int task) const {
    const int blocks = divide_up(inner_, expand_block_);
    // Tasks were counted before the routing was known. Those too many are spread evenly over the threads' shares.
    const auto runs_before = [&](int64_t place) { return place * run_count(memory) / most_runs_; };
    if (runs_before(task / blocks) == runs_before(task / blocks + 1)) return;
    const Run run = part<Run>(memory.tables, runs_at_)[runs_before(task / blocks)];
    const int column = task % blocks * expand_block_, width = std::min(expand_block_, inner_ - column);
    const auto product = [&](const Stack& stack, const std::vector<float>& bias, const OperandSpace& x, size_t at) {
      const Rows sums = stack.multiply(memory.step.kernels, run.expert, column, width, x.in(memory.tables),
                                       is_single() ? 0 : run.first, run.count, part<float>(memory.own, at));
      add_bias(memory.step.kernels, bias, static_cast<size_t>(run.expert) * inner_ + column, sums, run.count, width);
      return sums;
    };
    const Rows gate = product(m_.gate, m_.gate_bias, gate_input_, sums_at_);
    const Rows up = m_.up ? product(*m_.up, m_.up_bias, up_input_, more_sums_at_) : Rows{};
    Combine operands = {gate, {}, m_.activation, up, {}, {hidden(memory, run.first) + column, inner_}};
    if (m_.gating) {
      for (int i = 0; i < run.count; ++i)
        limit(*m_.gating, gate.data + i * gate.stride, up.data + i * up.stride, width);
      operands.scale = 1 / m_.gating->alpha;
    }
    memory.step.kernels.combine(operands, run.count, width);
  }

  static void add_bias(const Kernels& kernels, const std::vector<float>& bias, size_t at, Rows sums, int rows,
                       int width) {
    if (bias.empty()) return;
    kernels.combine({sums, {const_cast<float*>(&bias[at]), 0}, Activation::kNone, {}, {}, sums}, rows, width);
  }

  static void limit(Gating gating, float* __restrict gate, float* __restrict up, int width) {
    for (int i = 0; i < width; ++i) {
      const float g = gate[i], u = up[i] < -gating.limit ? -gating.limit : up[i];
      gate[i] = (g > gating.limit ? gating.limit : g) * gating.alpha;
      up[i] = (u > gating.limit ? gating.limit : u) + gating.up_offset;
    }
  }

  void prepare_hidden(const Scratch& memory, int begin, int end) const {
    for (int slot = begin; slot < end; ++slot)
      down_input_.prepare(memory.step.kernels, whole_hidden(memory, slot), memory.tables, slot, memory.own);
  }

  // A task sums all experts for its block, in their order, so a token's bits do not depend on the others in the step.
  void contract(const Scratch& memory, int task) const {
    const int blocks = divide_up(out_.width, contract_block_);
    const int first = task / blocks * summed_tokens_, count = std::min(summed_tokens_, tokens_ - first);
    const int column = task % blocks * contract_block_, width = std::min(contract_block_, out_.width - column);
    const Slot* const slots = part<Slot>(memory.tables, slots_at_);
    float* const totals = part<float>(memory.own, more_sums_at_);
    std::fill_n(totals, count * kBlockRows, 0.f);
    for (int index = 0; index < run_count(memory); ++index) {
      const Run run = part<Run>(memory.tables, runs_at_)[index];
      const auto slot_of = [&](int token) {
        const auto is_earlier = [token](const Slot& slot) { return slot.token < token; };
        return static_cast<int>(std::partition_point(slots + run.first, slots + run.first + run.count, is_earlier) -
                                slots);
      };
      const int begin = slot_of(first), end = slot_of(first + count);
      if (begin == end) continue;
      const Rows sums = m_.down.multiply(memory.step.kernels, run.expert, column, width, down_input_.in(memory.tables),
                                         begin, end - begin, part<float>(memory.own, sums_at_));
      add_bias(memory.step.kernels, m_.down_bias, static_cast<size_t>(run.expert) * out_.width + column, sums,
               end - begin, width);
      for (int i = begin; i < end; ++i) {
        add_share(sums.data + (i - begin) * sums.stride, slots[i].weight, width,
                  totals + (slots[i].token - first) * kBlockRows);
      }
    }
    const Step& step = memory.step;
    step.kernels.combine({{totals, kBlockRows},
                          {},
                          Activation::kNone,
                          {},
                          step.at(addend_, first, column),
                          step.at(out_, first, column)},
                         count, width);
  }

  static void add_share(const float* __restrict values, float weight, int width, float* __restrict totals) {
    for (int i = 0; i < width; ++i) totals[i] += values[i] * weight;
  }

  View x_, out_;
  std::optional<View> addend_;
  std::optional<NormWeights> norm_;
  Mixture m_;
  int experts_, used_, inner_;

  // Set by `plan` for the current step.
  int tokens_ = 0, slots_ = 0, most_runs_ = 0;
  int score_block_ = 0, expand_block_ = 0, contract_block_ = 0, summed_tokens_ = 0;
  size_t logits_at_ = 0, hidden_at_ = 0, row_at_ = 0, spare_at_ = 0, sums_at_ = 0, more_sums_at_ = 0;
  size_t choices_at_ = 0, slots_at_ = 0, runs_at_ = 0, run_count_at_ = 0, gathered_at_ = 0, joined_at_ = 0;
  OperandSpace router_input_, gate_input_, up_input_, down_input_;
};

}  // namespace

std::unique_ptr<Op> make_experts(View x, std::optional<NormWeights> norm, Mixture mixture, std::optional<View> addend,
                                 View out) {
  return std::make_unique<Experts>(x, std::move(norm), std::move(mixture), addend, out);
}

}  // namespace nspeed
