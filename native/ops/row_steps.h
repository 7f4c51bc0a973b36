// Steps such as a norm, an add or an activation, which one thread takes in turn on one row, with no barrier between.
// Together they are an op, or the prologue of a matmul.
#pragma once

#include <functional>
#include <utility>

#include "ops/op.h"

namespace nspeed {

// A view with a negative buffer number is a temporary: only these steps use it, so it lives in a thread's own memory.
class RowSteps {
 public:
  struct Place {
    View view;
    ptrdiff_t own_at;  // In a thread's own memory, or -1 if no step writes it.
  };

  struct Row {
    const Step& step;
    int index;
    float* own;   // Room for `floats()`.
    bool stores;  // If several threads compute this row, all but one keep every result to themselves.

    float* operator[](const Place& place) const {
      const bool is_own = place.own_at >= 0 && (place.view.buffer < 0 || !stores);
      return is_own ? own + place.own_at : step.at(place.view, index).data;
    }
    Rows operator[](const std::optional<Place>& place) const { return {place ? (*this)[*place] : nullptr, 0}; }
  };

  // Where to read a view, which may be a part of an earlier step's result.
  Place input(View view) {
    for (auto result = results_.rbegin(); result != results_.rend(); ++result) {
      if (result->view.buffer != view.buffer) continue;
      require(view.offset >= 0 && view.width > 0 && view.width <= result->view.width - view.offset,
              "a view lies outside its buffer");
      return {view, result->own_at + view.offset};
    }
    views_.push_back(view);
    return {view, -1};
  }
  std::optional<Place> input(std::optional<View> view) { return view ? std::optional(input(*view)) : std::nullopt; }

  Place output(View view) {
    require(view.offset == 0 && view.width > 0 && view.width <= kMaxWidth, "a step's result is out of range");
    if (view.buffer >= 0) views_.push_back(view);
    const ptrdiff_t at = std::exchange(floats_, floats_ + round_up(view.width, kLanes));
    return results_.emplace_back(Place{view, at});
  }

  void add(std::function<void(const Row&)> step) { steps_.push_back(std::move(step)); }

  bool empty() const { return steps_.empty(); }
  size_t floats() const { return floats_; }
  // Those that lie in the plan's buffers.
  const std::vector<View>& views() const { return views_; }

  void run(const Row& row) const {
    for (const auto& step : steps_) step(row);
  }

 private:
  std::vector<std::function<void(const Row&)>> steps_;
  std::vector<Place> results_;
  std::vector<View> views_;
  size_t floats_ = 0;
};

}  // namespace nspeed
