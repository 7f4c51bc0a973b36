// Everything that asks the operating system or the CPU directly. It is implemented in system/.
#pragma once

#include <cfenv>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <thread>
#include <utility>

namespace nspeed {

// Zeroed, page-aligned memory that the system commits on first use, and takes back when this is destroyed.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes);
  Memory(Memory&& other) noexcept { swap(other); }
  Memory& operator=(Memory&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Memory();

  // Makes room for `bytes`, without keeping the contents.
  void reserve(size_t bytes) {
    if (bytes > bytes_) *this = Memory(bytes);
  }
  // Gives up the first `bytes`, which must be whole cache lines.
  void skip(size_t bytes) {
    data_ += bytes;
    bytes_ -= bytes;
  }
  // Spreads the pages that are not yet used evenly over the NUMA nodes. Throws std::system_error.
  void interleave();

  size_t size() const { return bytes_; }
  template <class T = uint8_t>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  // Under a limit, this must fail before the heap does: the bindings cannot recover from a refused small allocation.
  static constexpr size_t kHeadroom = 3 << 19;

  void swap(Memory& other) noexcept {
    std::swap(mapping_, other.mapping_);
    std::swap(mapped_bytes_, other.mapped_bytes_);
    std::swap(bytes_, other.bytes_);
    std::swap(data_, other.data_);
  }
  void* mapping_ = nullptr;
  size_t mapped_bytes_ = 0, bytes_ = 0;
  uint8_t* data_ = nullptr;
};

// Throws std::system_error.
void pin_thread(std::thread& thread, int cpu);

// Holds the calling thread on one CPU while it lives, if the system lets it.
class PinnedCaller {
 public:
  explicit PinnedCaller(int cpu);
  PinnedCaller(const PinnedCaller&) = delete;
  ~PinnedCaller();

 private:
  [[maybe_unused]] uint64_t before_[16];
  [[maybe_unused]] bool pinned_ = false;
};

// Gives the calling thread the default rounding and subnormal numbers while it lives. A host program may have changed
// them, and results must not depend on that.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode();

 private:
#ifdef __x86_64__
  unsigned before_;
#else
  std::fenv_t before_;
#endif
};

// Asks that the calling thread run on the fast cores of a hybrid CPU. The system may ignore it.
void prefer_performance_cores();

// Whether the CPU and the system can run the kernels of that name.
bool cpu_supports(std::string_view isa);

// Asks the system for the registers that those kernels need beyond the usual ones. False if it refuses.
bool enable(std::string_view isa);

// One turn of a busy wait.
void cpu_relax();

int64_t process_id();

}  // namespace nspeed
