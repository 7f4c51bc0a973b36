// The system calls of Windows.
#include <windows.h>

#include <new>
#include <system_error>

#include "system.h"

namespace nspeed {

// Committed pages count against the system's limit at once, but take no memory until they are touched. Large pages
// would need a privilege that users lack.
Memory::Memory(size_t bytes) : mapped_bytes_(bytes), bytes_(bytes) {
  if (bytes == 0) return;
  mapping_ = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!mapping_) throw std::bad_alloc();
  void* const headroom = VirtualAlloc(nullptr, kHeadroom, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  VirtualFree(headroom ? headroom : mapping_, 0, MEM_RELEASE);
  if (!headroom) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(mapping_);
}

Memory::~Memory() {
  if (mapping_) VirtualFree(mapping_, 0, MEM_RELEASE);
}

// Windows has no such policy, so the pages are even only where there is one node.
void Memory::interleave() {
  ULONG last_node = 0;
  if (!GetNumaHighestNodeNumber(&last_node) || last_node > 0)
    throw std::system_error(std::make_error_code(std::errc::not_supported));
}

// A CPU's number is 64 times its processor group, plus its place there.
static bool pin(HANDLE thread, int cpu, GROUP_AFFINITY* before) {
  if (cpu < 0 || cpu / 64 >= GetActiveProcessorGroupCount()) return false;
  const GROUP_AFFINITY affinity = {KAFFINITY{1} << cpu % 64, static_cast<WORD>(cpu / 64), {}};
  return SetThreadGroupAffinity(thread, &affinity, before);
}

void pin_thread(std::thread& thread, int cpu) {
  if (!pin(thread.native_handle(), cpu, nullptr))
    throw std::system_error(std::make_error_code(std::errc::invalid_argument));
}

PinnedCaller::PinnedCaller(int cpu) {
  static_assert(sizeof before_ >= sizeof(GROUP_AFFINITY));
  pinned_ = pin(GetCurrentThread(), cpu, reinterpret_cast<GROUP_AFFINITY*>(before_));
}

PinnedCaller::~PinnedCaller() {
  if (pinned_) SetThreadGroupAffinity(GetCurrentThread(), reinterpret_cast<GROUP_AFFINITY*>(before_), nullptr);
}

// Otherwise Windows moves a program's threads to the efficiency cores once its window is out of sight.
void prefer_performance_cores() {
  THREAD_POWER_THROTTLING_STATE state = {THREAD_POWER_THROTTLING_CURRENT_VERSION,
                                         THREAD_POWER_THROTTLING_EXECUTION_SPEED, 0};
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &state, sizeof state);
}

bool enable(std::string_view) { return true; }

int64_t process_id() { return GetCurrentProcessId(); }

}  // namespace nspeed
