// The memory of recurrent layers: numbered states, each of which holds what every such layer knows after one token.
// Which sequence uses which state is decided in nspeed/runtime/states.py.
#pragma once

#include <vector>

#include "check.h"
#include "kernels/api.h"
#include "system.h"

namespace nspeed {

class States {
 public:
  size_t bytes() const { return floats_ * sizeof(float); }

  // Sets room aside in every state, and returns where it starts.
  size_t claim(size_t floats) {
    require(states_.empty(), "the states are already in use");
    const size_t at = floats_;
    floats_ += round_up(floats, kLanes);
    return at;
  }

  int add() {
    states_.emplace_back(bytes());
    return static_cast<int>(states_.size()) - 1;
  }

  float* at(int index) const {
    require(index >= 0 && static_cast<size_t>(index) < states_.size(), "there is no such state");
    return states_[index].data<float>();
  }

 private:
  size_t floats_ = 0;
  std::vector<Memory> states_;
};

}  // namespace nspeed
