// AMX's tile instructions in plain C++, over the scalar layer. It aborts wherever the hardware would fault.
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "isa/scalar.h"
#include "isa/tile_config.h"

namespace nspeed::NS_ISA {

inline thread_local TileConfig shapes;
inline thread_local uint8_t tiles[8][16][64];

inline void fault_unless(bool condition, const char* problem) {
  if (condition) return;
  fprintf(stderr, "AMX fault: %s\n", problem);
  abort();
}

inline void tiles_configure(const TileConfig& config) {
  fault_unless(config.palette == 1 && config.start_row == 0, "a bad palette");
  for (const uint8_t byte : config.reserved) fault_unless(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile], bytes = config.row_bytes[tile];
    fault_unless(rows <= (tile < 8 ? 16 : 0) && bytes <= 64 && (rows == 0) == (bytes == 0), "a bad shape");
  }
  shapes = config;
  memset(tiles, 0, sizeof tiles);
}

inline void tiles_release() { shapes = {}; }

inline int rows_of(int tile) {
  fault_unless(shapes.rows[tile] > 0 && shapes.row_bytes[tile] % 4 == 0, "a tile is not configured");
  return shapes.rows[tile];
}

template <int Tile>
void tile_zero() {
  memset(tiles[Tile], 0, rows_of(Tile) * sizeof tiles[Tile][0]);
}

template <int Tile>
void tile_load(const void* from, size_t stride) {
  for (int row = 0; row < rows_of(Tile); ++row) {
    memcpy(tiles[Tile][row], static_cast<const char*>(from) + row * stride, shapes.row_bytes[Tile]);
  }
}

template <int Tile>
void tile_store(void* to, size_t stride) {
  for (int row = 0; row < rows_of(Tile); ++row) {
    memcpy(static_cast<char*>(to) + row * stride, tiles[Tile][row], shapes.row_bytes[Tile]);
  }
}

// tdpbsud: sums[m][n] += signed[m][4k + i] * unsigned[k][4n + i], over all k and i < 4.
template <int Sums, int Signed, int Unsigned>
void tile_dot() {
  static_assert(Sums != Signed && Sums != Unsigned && Signed != Unsigned);
  fault_unless(rows_of(Sums) == rows_of(Signed) && shapes.row_bytes[Signed] == 4 * rows_of(Unsigned) &&
                   shapes.row_bytes[Sums] == shapes.row_bytes[Unsigned],
               "the shapes do not multiply");
  for (int m = 0; m < rows_of(Sums); ++m) {
    int32_t row[16];
    memcpy(row, tiles[Sums][m], sizeof row);
    for (int k = 0; k < shapes.row_bytes[Signed]; ++k) {
      for (int n = 0; n < shapes.row_bytes[Sums] / 4; ++n) {
        row[n] += static_cast<int8_t>(tiles[Signed][m][k]) * tiles[Unsigned][k / 4][4 * n + k % 4];
      }
    }
    memcpy(tiles[Sums][m], row, sizeof row);
  }
}

}  // namespace nspeed::NS_ISA
