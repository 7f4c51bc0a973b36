// Activation ranges for the modes in which a sequence's tokens share int8 scales. Sequences never share them.
#pragma once

#include <algorithm>

#include "ops/op.h"

namespace nspeed {

class SharedRanges {
 public:
  // `rows` are all of the step's rows, or its selected ones.
  void plan(const Step& step, Layout& shared, int rows, int blocks) {
    blocks_ = blocks;
    at_ = shared.add<Range>(static_cast<size_t>(rows) * blocks);
    const bool is_all = static_cast<size_t>(rows) == step.tokens.size();
    starts_.clear();
    for (const SequenceInput& sequence : step.sequences) {
      const auto selected = std::lower_bound(step.selected.begin(), step.selected.end(), sequence.first_row);
      starts_.push_back(is_all ? sequence.first_row : static_cast<int>(selected - step.selected.begin()));
    }
    starts_.push_back(rows);
  }

  int sequences() const { return static_cast<int>(starts_.size()) - 1; }
  Range* of_row(const Step& step, size_t row) const { return part<Range>(step.shared, at_) + row * blocks_; }

  // Once each row has its own ranges, this widens those of a sequence's first row to cover them all.
  void merge(const Step& step, int sequence) const {
    Range* const all = of_row(step, starts_[sequence]);
    for (int row = starts_[sequence] + 1; row < starts_[sequence + 1]; ++row) {
      const Range* const one = of_row(step, row);
      for (int i = 0; i < blocks_; ++i) all[i] = {std::min(all[i].low, one[i].low), std::max(all[i].high, one[i].high)};
    }
  }

  const Range* merged(const Step& step, int row) const {
    return of_row(step, *(std::upper_bound(starts_.begin(), starts_.end(), row) - 1));
  }

 private:
  int blocks_ = 0;
  size_t at_ = 0;
  std::vector<int> starts_;  // Each sequence's first row, and then the end.
};

}  // namespace nspeed
