// What every vector layer builds on.
//
// A layer defines F32 (16 floats) and I32 (16 integers, or a tile of 16 rows x 4 bytes) in a namespace of its own.
// Code that is compiled per instruction set must keep to such a namespace and call no inline function of the standard
// library: the linker keeps one copy of those, and it might be the copy with AVX-512 in it.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define NS_INLINE inline __attribute__((always_inline))
#define NS_LAMBDA __attribute__((always_inline))
#define NS_UNROLL _Pragma("GCC unroll 16")
