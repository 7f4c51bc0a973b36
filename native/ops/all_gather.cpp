#include "ops/all_gather.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace nspeed {
namespace {

enum Stage { kPack, kExchange, kUnpack };

size_t counted_floats(int rows, int width) {
  const size_t floats = static_cast<size_t>(rows) * width;
  require(floats <= INT_MAX, "the step has too many tokens for one MPI message");
  return floats;
}

class Vote : public Op {
 public:
  explicit Vote(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}
  std::vector<View> views() const override { return {}; }
  Work plan(const Step&, int) override { return {{1}}; }
  void run(const Step&, int, int, int, const Worker&) const override { channel_->vote(true); }

 private:
  std::shared_ptr<Channel> channel_;
};

class Gather : public Op {
 public:
  Gather(View x, Division division, View out) : x_(x), out_(out), division_(std::move(division)) {
    require(division_.own_width() <= x.width && division_.width() == out.width, "the parts do not fill their output");
  }

  std::vector<View> views() const override { return {x_, out_}; }

  Work plan(const Step&, int rows) override {
    rows_ = rows;
    if (rows == 1) return {{0, 1}};  // One row needs no packing.
    Layout shared;
    shared.add<float>(static_cast<size_t>(rows) * division_.own_width());
    all_at_ = shared.add<float>(division_.floats(rows));
    return {{rows, 1, rows}, shared};
  }

  void run(const Step& step, int stage, int begin, int end, const Worker&) const override {
    if (rows_ == 1) return division_.exchange(step.at(x_).data, 1, step.at(out_).data);
    float *const own = part<float>(step.shared, 0), *const all = part<float>(step.shared, all_at_);
    if (stage == kExchange) return division_.exchange(own, rows_, all);
    const size_t width = division_.own_width();
    for (int row = begin; row < end; ++row) {
      if (stage == kPack) {
        std::copy_n(step.at(x_, row).data, width, own + row * width);
      } else {
        division_.read_row(all, rows_, row, step.at(out_, row).data);
      }
    }
  }

 private:
  View x_, out_;
  Division division_;

  // Set by `plan` for the current step.
  int rows_ = 0;
  size_t all_at_ = 0;
};

// Each token's row comes from the rank that holds it.
class SplitEmbed : public Op {
 public:
  SplitEmbed(const Weight& table, std::shared_ptr<Channel> channel, std::vector<int> borders, View out, float factor,
             bool ids_only)
      : table_(table),
        channel_(std::move(channel)),
        borders_(std::move(borders)),
        out_(out),
        factor_(factor),
        ids_only_(ids_only) {
    const int rank = channel_->rank();
    require(borders_.size() == channel_->ranks() + 1u && borders_[0] == 0 &&
                std::is_sorted(borders_.begin(), borders_.end()) && borders_[rank + 1] - borders_[rank] == table.rows &&
                table.columns == out.width,
            "an embedding does not fit its output");
  }

  std::vector<View> views() const override { return {out_}; }

  Work plan(const Step& step, int rows) override {
    for (const SequenceInput& sequence : step.sequences) {
      require(ids_only_ || sequence.embedding_width == 0 || sequence.embedding_width == out_.width,
              "the embeddings have the wrong width");
    }
    counts_.assign(channel_->ranks(), 0);
    places_.resize(rows);
    for (int row = 0; row < rows; ++row) {
      const int token = step.tokens[row];
      require(token >= 0 && token < borders_.back(), "a token is beyond its embedding");
      if (step.embeddings[row] && !ids_only_) continue;
      const auto holder = std::upper_bound(borders_.begin(), borders_.end(), token) - borders_.begin() - 1;
      places_[row] = {static_cast<int>(holder), counts_[holder]++};
    }
    firsts_.assign(1, 0);
    for (const int count : counts_) firsts_.push_back(firsts_.back() + count);
    Layout shared;
    shared.add<float>(counted_floats(rows, out_.width));
    all_at_ = shared.add<float>(counted_floats(rows, out_.width));
    return {{rows, 1, rows}, shared};
  }

  void run(const Step& step, int stage, int begin, int end, const Worker&) const override {
    float *const own = part<float>(step.shared, 0), *const all = part<float>(step.shared, all_at_);
    if (stage == kExchange) return channel_->all_gather(own, counts_, out_.width, all);
    const size_t width = out_.width;
    for (int row = begin; row < end; ++row) {
      const auto [holder, index] = places_[row];
      const float* const given = ids_only_ ? nullptr : step.embeddings[row];
      if (stage == kUnpack) {
        std::copy_n(given ? given : all + (firsts_[holder] + index) * width, width, step.at(out_, row).data);
      } else if (!given && holder == channel_->rank()) {
        step.kernels.weight_row(table_, step.tokens[row] - borders_[holder], own + index * width);
        if (factor_ != 1) std::for_each_n(own + index * width, width, [&](float& value) { value *= factor_; });
      }
    }
  }

 private:
  Weight table_;
  std::shared_ptr<Channel> channel_;
  std::vector<int> borders_;
  View out_;
  float factor_;
  bool ids_only_;

  // Set by `plan` for the current step.
  std::vector<int> counts_, firsts_;         // How many tokens each rank holds, and those before it.
  std::vector<std::pair<int, int>> places_;  // Each token's rank, and its number among that rank's.
  size_t all_at_ = 0;
};

}  // namespace

Division::Division(std::shared_ptr<Channel> channel, std::vector<int> widths)
    : channel_(std::move(channel)), widths_(std::move(widths)) {
  require(widths_.size() == static_cast<size_t>(channel_->ranks()), "each rank needs a width");
  for (const int width : widths_) {
    require(width >= 0 && width <= kMaxWidth - width_, "a rank's width is out of range");
    width_ += width;
  }
}

size_t Division::floats(int rows) const { return counted_floats(rows, width_); }

void Division::read_row(const float* all, int rows, int row, float* out) const {
  for (const size_t width : widths_) {
    out = std::copy_n(all + row * width, width, out);
    all += rows * width;
  }
}

std::unique_ptr<Op> make_vote(std::shared_ptr<Channel> channel) { return std::make_unique<Vote>(std::move(channel)); }

std::unique_ptr<Op> make_gather(View x, Division division, View out) {
  return std::make_unique<Gather>(x, std::move(division), out);
}

std::unique_ptr<Op> make_split_embed(const Weight& table, std::shared_ptr<Channel> channel, std::vector<int> borders,
                                     View out, float factor, bool ids_only) {
  return std::make_unique<SplitEmbed>(table, std::move(channel), std::move(borders), out, factor, ids_only);
}

}  // namespace nspeed
