// What the processor can do. On x86 it is asked directly, since a compiler's own table needs its run-time library.
#include "system.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace nspeed {

#if defined(__x86_64__)

namespace {

struct CpuidLeaf {
  CpuidLeaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // They stay zero if the CPU has no such leaf.
};

template <class... Bits>
bool has_bits(unsigned word, Bits... bits) {
  return ((word >> bits & 1) && ...);
}

// XCR0: the registers that the system saves when it switches threads. Any others are not safe to use.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

struct X86Features {
  X86Features() {
    constexpr int kFma = 12, kOsXsave = 27, kAvx = 28, kF16c = 29;   // Leaf 1, ecx.
    constexpr int kAvx2 = 5, kF = 16, kDq = 17, kBw = 30, kVl = 31;  // Leaf 7, ebx.
    constexpr int kVnni = 11, kAmxTile = 24, kAmxInt8 = 25;          // Leaf 7, ecx and edx.
    constexpr int kAvxVnni = 4, kBf16 = 5;                           // Leaf 7.1, eax.
    constexpr int kXmm = 1, kYmm = 2, kMasks = 5, kZmm = 6, kZmm16To31 = 7, kTileConfig = 17, kTiles = 18;  // XCR0.
    const CpuidLeaf basic(1, 0), extended(7, 0), more(7, 1);
    const unsigned saved = has_bits(basic.ecx, kOsXsave) ? saved_registers() : 0;
    avx2 = has_bits(saved, kXmm, kYmm) && has_bits(basic.ecx, kFma, kAvx, kF16c) && has_bits(extended.ebx, kAvx2);
    avx_vnni = avx2 && has_bits(more.eax, kAvxVnni);
    avx512_vnni = avx2 && has_bits(saved, kMasks, kZmm, kZmm16To31) && has_bits(extended.ebx, kF, kDq, kBw, kVl) &&
                  has_bits(extended.ecx, kVnni);
    avx512_bf16 = avx512_vnni && has_bits(more.eax, kBf16);
    amx = avx512_bf16 && has_bits(saved, kTileConfig, kTiles) && has_bits(extended.edx, kAmxTile, kAmxInt8);
  }
  bool avx2, avx_vnni, avx512_vnni, avx512_bf16, amx;
};

}  // namespace

#elif defined(__aarch64__) && defined(__APPLE__)

static bool has_arm_feature(const char* name) {
  int present = 0;
  size_t bytes = sizeof present;
  return sysctlbyname(name, &present, &bytes, nullptr, 0) == 0 && present;
}

#endif

bool cpu_supports(std::string_view isa) {
#if defined(__x86_64__)
  static const X86Features cpu;  // In a virtual machine, each cpuid traps.
  if (isa == "avx2") return cpu.avx2;
  if (isa == "avx_vnni") return cpu.avx_vnni;
  if (isa == "avx512_vnni") return cpu.avx512_vnni;
  if (isa == "avx512_bf16") return cpu.avx512_bf16;
  if (isa == "amx") return cpu.amx;
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack.
  const bool dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (isa == "neon") return dot_product;
  if (isa == "neon_i8mm") return dot_product && (getauxval(AT_HWCAP2) & kI8mm);
#elif defined(__aarch64__) && defined(__APPLE__)
  if (isa == "neon") return true;  // Every Mac with an Arm processor has the dot product.
  if (isa == "neon_i8mm") return has_arm_feature("hw.optional.arm.FEAT_I8MM");
#endif
  return isa == "scalar";
}

#if defined(__x86_64__)
// MinGW's fesetenv resets only the x87 unit.
DefaultFloatMode::DefaultFloatMode() : before_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
DefaultFloatMode::~DefaultFloatMode() { _mm_setcsr(before_); }
#else
DefaultFloatMode::DefaultFloatMode() {
  std::fegetenv(&before_);
  std::fesetenv(FE_DFL_ENV);
}
DefaultFloatMode::~DefaultFloatMode() { std::fesetenv(&before_); }
#endif

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace nspeed
