// The system calls of Linux and macOS.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>
#include <system_error>

#include "system.h"

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#endif

namespace nspeed {

Memory::Memory(size_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
#ifdef NS_FENCES  // AddressSanitizer watches the heap, and no mappings.
  if (posix_memalign(&mapping_, sysconf(_SC_PAGESIZE), mapped_bytes_ = bytes)) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(std::memset(mapping_, 0, bytes));
#else
  constexpr size_t kHugePage = 2 << 20;
  const size_t slack = bytes >= kHugePage ? kHugePage : 0;  // Room to start on a huge page.
  mapped_bytes_ = bytes + slack;
  mapping_ = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  void* const headroom = mmap(nullptr, kHeadroom, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (headroom == MAP_FAILED) {
    munmap(mapping_, mapped_bytes_);
    throw std::bad_alloc();
  }
  munmap(headroom, kHeadroom);
  data_ = static_cast<uint8_t*>(mapping_);
  if (slack == 0) return;
  data_ += -reinterpret_cast<uintptr_t>(data_) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);
#endif
#endif
}

Memory::~Memory() {
#ifdef NS_FENCES
  std::free(mapping_);
#else
  if (mapping_) munmap(mapping_, mapped_bytes_);
#endif
}

#ifdef __linux__

void Memory::interleave() {
  constexpr unsigned long kNodes = 1024;
  unsigned long nodes[kNodes / 64] = {};
  if (syscall(SYS_get_mempolicy, nullptr, nodes, kNodes, nullptr, MPOL_F_MEMS_ALLOWED) == 0 &&
      syscall(SYS_mbind, mapping_, mapped_bytes_, MPOL_INTERLEAVE, nodes, kNodes, 0) == 0) {
    return;
  }
  // A kernel that was built without NUMA has one node, which is then as even as it gets.
  if (errno != ENOSYS) throw std::system_error(errno, std::generic_category());
}

static int pin(pthread_t thread, int cpu) {
  if (cpu < 0 || cpu >= CPU_SETSIZE) return EINVAL;
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  return pthread_setaffinity_np(thread, sizeof set, &set);
}

void pin_thread(std::thread& thread, int cpu) {
  if (const int error = pin(thread.native_handle(), cpu)) throw std::system_error(error, std::generic_category());
}

PinnedCaller::PinnedCaller(int cpu) {
  static_assert(sizeof before_ == sizeof(cpu_set_t));
  pinned_ =
      sched_getaffinity(0, sizeof before_, reinterpret_cast<cpu_set_t*>(before_)) == 0 && !pin(pthread_self(), cpu);
}

PinnedCaller::~PinnedCaller() {
  if (pinned_) sched_setaffinity(0, sizeof before_, reinterpret_cast<cpu_set_t*>(before_));
}

#else

// A Mac has one memory node, and does not let a thread choose its CPU.
void Memory::interleave() {}
void pin_thread(std::thread&, int) { throw std::system_error(ENOTSUP, std::generic_category()); }
PinnedCaller::PinnedCaller(int) {}
PinnedCaller::~PinnedCaller() = default;

#endif

// Linux moves busy threads there unasked.
void prefer_performance_cores() {
#ifdef __APPLE__
  pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
}

bool enable(std::string_view isa) {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (isa == "amx") return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return isa != "amx";
}

int64_t process_id() { return getpid(); }

}  // namespace nspeed
