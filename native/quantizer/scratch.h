// Working memory that starts at a cache line, and that nothing has to clear.
#pragma once

#include <cstddef>
#include <memory>

namespace nspeed {

template <class T>
class Scratch {
 public:
  explicit Scratch(size_t count) : lines_(new Line[count * sizeof(T) / sizeof(Line) + 1]) {}
  T* data() const { return reinterpret_cast<T*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
};

}  // namespace nspeed
