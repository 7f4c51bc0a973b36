#include "system.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>
#include <system_error>
#include <utility>

#ifdef __linux__
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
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
  // Under a limit, this must fail before the heap does: the bindings cannot recover from a refused small allocation.
  constexpr size_t kHeadroom = 3 << 19;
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

void Memory::swap(Memory& other) noexcept {
  std::swap(mapping_, other.mapping_);
  std::swap(mapped_bytes_, other.mapped_bytes_);
  std::swap(bytes_, other.bytes_);
  std::swap(data_, other.data_);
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

void Memory::interleave() { throw std::system_error(ENOTSUP, std::generic_category()); }
void pin_thread(std::thread&, int) { throw std::system_error(ENOTSUP, std::generic_category()); }
PinnedCaller::PinnedCaller(int) {}
PinnedCaller::~PinnedCaller() {}

#endif

bool cpu_supports(std::string_view isa) {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
  constexpr unsigned kAvxVnni = 1 << 4, kAmxTileAndInt8 = 3 << 24;
  if (isa == "avx2") return avx2;
  if (isa == "avx_vnni") return avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnni);
  if (isa == "avx512_vnni") return avx512;
  if (isa == "avx512_bf16") return bf16;
  if (isa == "amx") return bf16 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (~edx & kAmxTileAndInt8) == 0;
#elif defined(__aarch64__) && defined(__linux__)
  if (isa == "neon") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (isa == "neon") return true;  // Every Mac with an Arm processor has the dot product.
#endif
  return isa == "scalar";
}

bool enable(std::string_view isa) {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (isa == "amx") return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return isa != "amx";
}

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

long process_id() { return getpid(); }

}  // namespace nspeed
