// Cuts one block of memory into parts: an op's scratch space, a page of the cache, or a recurrent state.
//
// AddressSanitizer knows only where a block ends. So a build for it puts a fence after each part, which it then
// watches.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "check.h"
#include "system.h"

#ifdef NS_FENCES
#include <sanitizer/asan_interface.h>
#endif

namespace nspeed {

#ifdef NS_FENCES
constexpr size_t kFenceBytes = 128;
inline void forbid(const void* start, size_t bytes) { __asan_poison_memory_region(start, bytes); }
inline void allow(const void* start, size_t bytes) { __asan_unpoison_memory_region(start, bytes); }
#else
constexpr size_t kFenceBytes = 0;
inline void forbid(const void*, size_t) {}
inline void allow(const void*, size_t) {}
#endif

class Layout {
 public:
  // Where the new part starts, which is on a cache line.
  template <class T>
  size_t add(size_t count) {
    const size_t at = bytes_;
    if (count == 0) return at;
    bytes_ += round_up(count * sizeof(T), 64) + kFenceBytes;
    if (kFenceBytes) parts_.emplace_back(at, count * sizeof(T));
    return at;
  }
  size_t bytes() const { return bytes_; }

  // Forbids all of the memory but the parts.
  void fence(const Memory& memory) const {
    forbid(memory.data(), memory.size());
    for (const auto& [at, bytes] : parts_) allow(memory.data() + at, bytes);
  }

 private:
  size_t bytes_ = 0;
  std::vector<std::pair<size_t, size_t>> parts_;
};

template <class T>
T* part(uint8_t* memory, size_t at) {
  return reinterpret_cast<T*>(memory + at);
}

}  // namespace nspeed
