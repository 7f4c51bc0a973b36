// Argument checks, and the integer arithmetic that sizes are computed with.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace nspeed {

// nspeed/limits.py refuses a file before it reaches the bounds of the native code, which hold for any caller.

// The widest row, and the most rows of a weight. It keeps every product of a width and a small constant within an int.
constexpr int kMaxWidth = 1 << 24;
// A step has up to a task for each head and token, and counts them in an int.
constexpr int kMaxHeads = 1 << 14;

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

template <class T>
constexpr T divide_up(T a, int b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, int multiple) {
  return divide_up(a, multiple) * multiple;
}

}  // namespace nspeed
