// The shapes of AMX's tiles, as the instruction ldtilecfg reads them.
#pragma once

#include <stdint.h>

namespace nspeed {

struct alignas(64) TileConfig {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileConfig) == 64);

}  // namespace nspeed
