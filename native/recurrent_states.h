// The memory of recurrent layers: numbered slots, each with the state of all such layers after one token.
// Which sequence uses which state is decided in nspeed/runtime/cache/recurrent_state.py.
#pragma once

#include <vector>

#include "check.h"
#include "memory_layout.h"

namespace nspeed {

class States {
 public:
  size_t bytes() const { return layout_.bytes(); }

  // Sets room aside in every state, and returns where it starts.
  size_t claim(size_t floats) {
    require(states_.empty(), "the states are already in use");
    return layout_.add<float>(floats) / sizeof(float);
  }

  int add() {
    layout_.fence(states_.emplace_back(bytes()));
    return static_cast<int>(states_.size()) - 1;
  }

  float* at(int index) const {
    require(index >= 0 && static_cast<size_t>(index) < states_.size(), "there is no such state");
    return states_[index].data<float>();
  }

 private:
  Layout layout_;
  std::vector<Memory> states_;
};

}  // namespace nspeed
