// The memory of recurrent layers, in numbered slots of two kinds. A *state* is that of all such layers after one token.
// A *log* has their inputs for the few tokens after a state, from which the state after any of these can be made.
// Which sequence uses which slot is decided in nspeed/runtime/cache/recurrent_state.py.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>

#include "check.h"
#include "memory_layout.h"

namespace nspeed {

constexpr int kLogTokens = 7;  // The guesses of a speculative step.

class States {
 public:
  struct Slot {
    Memory memory;
    bool is_log;
    // The length of the sequence that it follows. A step may change a state in place, and this tells whether it did.
    int length = -1;
  };

  size_t bytes(bool log) const { return layouts_[log].bytes(); }

  // Sets room aside in every state, or in every log, and returns where it starts.
  size_t claim(size_t floats, bool log) {
    require(slots_.empty(), "the states are already in use");
    return layouts_[log].add<float>(floats) / sizeof(float);
  }

  int add(bool log) {
    Slot slot = {Memory(bytes(log)), log};
    layouts_[log].fence(slot.memory);
    const size_t index = std::find(slots_.begin(), slots_.end(), std::nullopt) - slots_.begin();
    (index < slots_.size() ? slots_[index] : slots_.emplace_back()) = std::move(slot);
    return static_cast<int>(index);
  }

  // Gives its memory back to the system. A later slot gets its number.
  void remove(int index) {
    at(index);  // It checks the index.
    slots_[index].reset();
  }

  const Slot& at(int index) const {
    require(index >= 0 && static_cast<size_t>(index) < slots_.size() && slots_[index], "there is no such state");
    return *slots_[index];
  }

  void set_length(int index, int length) { const_cast<Slot&>(at(index)).length = length; }

 private:
  Layout layouts_[2];
  std::deque<std::optional<Slot>> slots_;
};

}  // namespace nspeed
