// The AVX-512 layer, with AMX's tile instructions. tests/kernels/amx_model.h says what each one does.
// They are in assembly because GCC's intrinsics neither take template arguments nor declare the memory that they use.
#pragma once

#include "isa/avx512.h"
#include "isa/tile_config.h"

namespace nspeed::NS_ISA {

NS_INLINE void tiles_configure(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }
NS_INLINE void tiles_release() { asm volatile("tilerelease"); }

template <int Tile>
NS_INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
NS_INLINE void tile_load(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
NS_INLINE void tile_store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int Signed, int Unsigned>
NS_INLINE void tile_dot() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Signed), "i"(Unsigned));
}

}  // namespace nspeed::NS_ISA
