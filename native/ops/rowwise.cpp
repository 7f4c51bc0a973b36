#include "ops/rowwise.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "weight.h"

namespace nspeed {
namespace {

using Row = RowSteps::Row;

class Rowwise : public Op {
 public:
  explicit Rowwise(RowSteps steps) : steps_(std::move(steps)) {}
  std::vector<View> views() const override { return steps_.views(); }
  Work plan(const Step&, int rows) override {
    Layout worker;
    worker.add<float>(steps_.floats());
    return {{rows}, {}, worker};
  }
  void run(const Step& step, int, int begin, int end, const Worker& worker) const override {
    for (int row = begin; row < end; ++row) steps_.run({step, row, part<float>(worker.scratch, 0), true});
  }

 private:
  RowSteps steps_;
};

class Select : public Op {
 public:
  Select(View x, View out) : x_(x), out_(out) {}
  std::vector<View> views() const override { return {x_, out_}; }
  Work plan(const Step&, int rows) override { return {{rows}}; }
  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int row = begin; row < end; ++row) {
      std::copy_n(step.at(x_, step.selected[row]).data, x_.width, step.at(out_, row).data);
    }
  }

 private:
  View x_, out_;
};

void require_same_width(const std::vector<View>& views) {
  for (const View& view : views) require(view.width == views[0].width, "an op's operands differ in width");
}

const std::vector<int>& indices(const Step& step, int index) {
  if (index >= kFirstCoordinate) return step.coordinates[index - kFirstCoordinate];
  return index == kTokenIndex ? step.tokens : index == kPositionIndex ? step.positions : step.axes[index - kFirstAxis];
}

void require_indices(const Step& step, int index) {
  require(index >= 0 && index < kFirstCoordinate + kCoordinates && indices(step, index).size() == step.tokens.size(),
          "a sequence lacks an axis of its positions");
}

class Embed : public Op {
 public:
  Embed(const Weight& table, int index, View out, float factor, bool ids_only)
      : table_(table), index_(index), out_(out), factor_(factor), takes_rows_(index == kTokenIndex && !ids_only) {
    require(table.columns == out.width, "an embedding does not fit its output");
  }
  std::vector<View> views() const override { return {out_}; }
  Work plan(const Step& step, int rows) override {
    require_indices(step, index_);
    for (const int index : indices(step, index_)) {
      require(index >= 0 && index < table_.rows, "a token or position is beyond its embedding");
    }
    for (const SequenceInput& sequence : step.sequences) {
      require(!takes_rows_ || sequence.embedding_width == 0 || sequence.embedding_width == out_.width,
              "the embeddings have the wrong width");
    }
    Layout worker;
    if (has_transform(table_)) worker.add<float>(out_.width);
    return {{rows}, {}, worker};
  }
  void run(const Step& step, int, int begin, int end, const Worker& worker) const override {
    for (int row = begin; row < end; ++row) {
      if (step.embeddings[row] && takes_rows_) {
        std::copy_n(step.embeddings[row], out_.width, step.at(out_, row).data);
      } else {
        float* values = step.at(out_, row).data;
        look_up(step.kernels, indices(step, index_)[row], part<float>(worker.scratch, 0), values);
        if (factor_ != 1) std::for_each_n(values, out_.width, [&](float& value) { value *= factor_; });
      }
    }
  }

 private:
  // A tied embedding may be stored with the head's input transform, which a lookup has to undo.
  void look_up(const Kernels& kernels, int row, float* spare, float* out) const {
    if (!has_transform(table_)) return kernels.weight_row(table_, row, out);
    const auto [order, scales, hadamard] = table_.transform;
    kernels.weight_row(table_, row, spare);
    kernels.transform({nullptr, nullptr, hadamard}, spare, out_.width, spare);
    for (int i = 0; i < out_.width; ++i) out[order ? order[i] : i] = scales ? spare[i] * scales[i] : spare[i];
  }

  Weight table_;
  int index_;
  View out_;
  float factor_;
  bool takes_rows_;
};

class Features : public Op {
 public:
  explicit Features(View out) : out_(out) {}
  std::vector<View> views() const override { return {out_}; }
  Work plan(const Step& step, int rows) override {
    for (const SequenceInput& sequence : step.sequences) {
      require(sequence.embedding_width == out_.width, "the features are missing or have the wrong width");
    }
    return {{rows}};
  }
  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int row = begin; row < end; ++row) std::copy_n(step.embeddings[row], out_.width, step.at(out_, row).data);
  }

 private:
  View out_;
};

class Extras : public Op {
 public:
  Extras(int start, View out) : start_(start), out_(out) { require(start >= 0, "the extras start out of range"); }
  std::vector<View> views() const override { return {out_}; }
  Work plan(const Step& step, int) override {
    for (const SequenceInput& sequence : step.sequences) {
      require(!sequence.extras.data || sequence.extras.stride - start_ >= out_.width, "the extras are too narrow");
    }
    return {{static_cast<int>(step.chunks.size())}};
  }
  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int index = begin; index < end; ++index) {
      const Chunk& chunk = step.chunks[index];
      const Rows given = chunk.sequence->extras;
      for (int row = chunk.first_row; row < chunk.first_row + chunk.tokens; ++row) {
        float* const out = step.at(out_, row).data;
        if (given.data) {
          std::copy_n(given.data + (row - chunk.sequence->first_row) * given.stride + start_, out_.width, out);
        } else {
          std::fill_n(out, out_.width, 0.f);
        }
      }
    }
  }

 private:
  int start_;
  View out_;
};

class Hidden : public Op {
 public:
  Hidden(View x, std::optional<NormWeights> norm) : x_(x), norm_(std::move(norm)) {
    if (norm_) norm_->check(x.width);
  }
  std::vector<View> views() const override { return {x_}; }
  Work plan(const Step& step, int rows) override {
    if (!step.hidden.data) return {};
    require(step.hidden.stride == x_.width, "the hidden states have the wrong width");
    return {{rows}};
  }
  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int row = begin; row < end; ++row) {
      float* const out = step.hidden.data + row * step.hidden.stride;
      if (norm_) {
        norm_->apply(step.kernels, step.at(x_, row).data, out);
      } else {
        std::copy_n(step.at(x_, row).data, x_.width, out);
      }
    }
  }

 private:
  View x_;
  std::optional<NormWeights> norm_;
};

float frequency(const Frequencies& all, int pair, int length) {
  if (all.long_after == 0 || length <= all.long_after) return all.normal[pair];
  if (!all.long_ones.empty()) return all.long_ones[pair];
  // Dynamic NTK multiplies the base by stretch^(dims / (dims - 2)).
  const double stretch = static_cast<double>(all.dynamic_factor) * length / all.long_after - (all.dynamic_factor - 1);
  const double last = std::max<size_t>(all.normal.size() - 1, 1);
  return static_cast<float>(all.normal[pair] * std::pow(stretch, -pair / last));
}

class RopeAngles : public Op {
 public:
  RopeAngles(Frequencies all, std::vector<int> indices, View out)
      : all_(std::move(all)), indices_(std::move(indices)), out_(out) {
    const size_t pairs = all_.normal.size();
    require(static_cast<size_t>(out.width) == 2 * pairs, "the rope angles do not fit their output");
    require(indices_.size() == pairs, "each frequency needs an axis");
    require(all_.long_ones.empty() || all_.long_ones.size() == pairs, "the frequency lists differ");
  }
  std::vector<View> views() const override { return {out_}; }
  Work plan(const Step& step, int rows) override {
    for (const int index : indices_) require_indices(step, index);
    return {{rows}};
  }
  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int row = begin; row < end; ++row) {
      float* const cosines = step.at(out_, row).data;
      float* const sines = cosines + out_.width / 2;
      for (int pair = 0; pair < out_.width / 2; ++pair) {
        // The angle is rounded to a float on purpose: models are trained that way.
        const float angle =
            static_cast<float>(indices(step, indices_[pair])[row]) * frequency(all_, pair, step.final_lengths[row]);
        cosines[pair] = std::cos(angle) * all_.magnitude;
        sines[pair] = std::sin(angle) * all_.magnitude;
      }
    }
  }

 private:
  Frequencies all_;
  std::vector<int> indices_;
  View out_;
};

}  // namespace

std::unique_ptr<Op> make_features(View out) { return std::make_unique<Features>(out); }

std::unique_ptr<Op> make_embed(const Weight& table, int index, View out, float factor, bool ids_only) {
  return std::make_unique<Embed>(table, index, out, factor, ids_only);
}

std::unique_ptr<Op> make_extras(int start, View out) { return std::make_unique<Extras>(start, out); }

std::unique_ptr<Op> make_hidden(View x, std::optional<NormWeights> norm) {
  return std::make_unique<Hidden>(x, std::move(norm));
}

std::unique_ptr<Op> make_select(View x, View out) {
  require_same_width({x, out});
  return std::make_unique<Select>(x, out);
}

std::unique_ptr<Op> make_rope_angles(Frequencies frequencies, std::vector<int> indices, View out) {
  return std::make_unique<RopeAngles>(std::move(frequencies), std::move(indices), out);
}

std::unique_ptr<Op> make_row_steps(RowSteps steps) { return std::make_unique<Rowwise>(std::move(steps)); }

void add_clip(RowSteps& steps, View x, float low, float high, View out) {
  require_same_width({x, out});
  const auto from = steps.input(x), to = steps.output(out);
  steps.add([=](const Row& row) {
    std::transform(row[from], row[from] + x.width, row[to],
                   [=](float value) { return std::min(std::max(value, low), high); });
  });
}

void add_norm(RowSteps& steps, View x, NormWeights norm, View out) {
  require_same_width({x, out});
  norm.check(x.width);
  const auto from = steps.input(x), to = steps.output(out);
  steps.add([from, to, norm = std::move(norm)](const Row& row) { norm.apply(row.step.kernels, row[from], row[to]); });
}

void add_elementwise(RowSteps& steps, View x, ScaledActivation activation, std::optional<View> factor,
                     std::optional<View> addend, View out) {
  require_same_width({x, factor.value_or(x), addend.value_or(x), out});
  const auto times = steps.input(factor), plus = steps.input(addend);
  const auto from = steps.input(x), to = steps.output(out);
  steps.add([=](const Row& row) {
    Combine operands = {{row[from], 0}, {}, {}, row[times], row[plus], {row[to], 0}};
    activation.set(operands);
    row.step.kernels.combine(operands, 1, x.width);
  });
}

void add_concat(RowSteps& steps, const std::vector<View>& parts, View out) {
  int64_t width = 0;
  std::vector<RowSteps::Place> places;
  for (const View& one : parts) {
    width += one.width;
    places.push_back(steps.input(one));
  }
  require(width == out.width, "the parts do not fill their output");
  steps.add([places = std::move(places), to = steps.output(out)](const Row& row) {
    float* next = row[to];
    for (const RowSteps::Place& one : places) next = std::copy_n(row[one], one.view.width, next);
  });
}

void add_rope(RowSteps& steps, View x, View angles, int head_dim, bool interleaved, int sections, View out) {
  require_same_width({x, out});
  require(head_dim > 0 && x.width % head_dim == 0 && angles.width <= head_dim, "rope does not fit its heads");
  require(sections > 0 && sections <= angles.width && angles.width / 2 % sections == 0,
          "rope does not fit its sections");
  const int pairs = angles.width / 2 / sections;
  const auto from = steps.input(x), turns = steps.input(angles), to = steps.output(out);
  steps.add([=](const Row& row) {
    float* const heads = row[to];
    std::copy_n(row[from], x.width, heads);
    for (int at = 0; at < x.width; at += head_dim) {
      for (int start = 0; start < 2 * pairs * sections; start += 2 * pairs) {
        row.step.kernels.rotate({pairs, interleaved}, row[turns] + start, heads + at + start);
      }
    }
  });
}

}  // namespace nspeed
