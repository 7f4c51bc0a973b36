#include "retile.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "check.h"
#include "kernels/api.h"

namespace nspeed {
namespace {

// A word for each row of a panel. The loops over it are simple enough for any compiler to vectorise.
using Tile = std::array<uint32_t, kLanes>;

constexpr int kMaxBlockTiles = kSuperGroup / 4;

constexpr uint32_t in_each_byte(uint32_t value) { return value * 0x01010101u; }

void move_bits(const Tile words, const BitMove move, Tile& tile) {
  const uint32_t mask = (1u << move.width) - 1;
  if (move.step == 8) {
    for (int row = 0; row < kLanes; ++row) tile[row] ^= (words[row] >> move.shift & in_each_byte(mask)) << move.low;
    return;
  }
  const int gap = 8 - move.step;
  for (int row = 0; row < kLanes; ++row) {
    const uint32_t x = words[row] >> move.shift;
    const uint32_t spread =
        (x & mask) | (x << gap & mask << 8) | (x << 2 * gap & mask << 16) | (x << 3 * gap & mask << 24);
    tile[row] ^= spread << move.low;
  }
}

// Packs `Width` bits, from bit `low` up, of a unit's four tiles.
template <int Width>
uint8_t* pack_plane(const Tile* tiles, int low, uint8_t* out) {
  constexpr int kPerVector = std::min(4, 8 / Width);
  constexpr size_t kBytes = Width == 1 ? sizeof(Tile) / 2 : sizeof(Tile);
  for (int first = 0; first < 4; first += kPerVector, out += kBytes) {
    Tile vector{};
    for (int i = 0; i < kPerVector; ++i) {
      for (int row = 0; row < kLanes; ++row) {
        vector[row] |= (tiles[first + i][row] >> low & in_each_byte((1u << Width) - 1)) << i * Width;
      }
    }
    if constexpr (Width == 1) {
      for (int row = 0; row < kLanes / 2; ++row) vector[row] |= vector[row + kLanes / 2] << 4;
    }
    std::memcpy(out, vector.data(), kBytes);
  }
  return out;
}

uint8_t* pack_unit(const Tile* tiles, int bits, uint8_t* out) {
  if (bits & 8) out = pack_plane<8>(tiles, 0, out);
  if (bits & 4) out = pack_plane<4>(tiles, 0, out);
  if (bits & 2) out = pack_plane<2>(tiles, bits & 4, out);
  if (bits & 1) out = pack_plane<1>(tiles, bits & 6, out);
  return out;
}

}  // namespace

Retiler::Retiler(int block_bytes, int count, int bits, int flip, std::vector<BitMove> moves)
    : block_bytes_(block_bytes),
      block_tiles_(count / 4),
      bits_(bits),
      flip_(in_each_byte(flip)),
      moves_(std::move(moves)) {
  require(block_bytes >= 4 && count > 0 && count % 4 == 0 && count <= kSuperGroup, "a block's size is out of range");
  require(bits >= 2 && bits <= 8, "codes take 2 to 8 bits");
  for (const BitMove& move : moves_) {
    require(move.at >= 0 && move.at <= block_bytes - 4 && move.tile >= 0 && move.tile < block_tiles_,
            "a move lies outside its block");
    require(move.width > 0 && move.width <= move.step && move.step <= 8 && move.shift >= 0 &&
                move.shift <= 32 - 3 * move.step - move.width && move.low >= 0 && move.low <= bits - move.width,
            "a move lies outside its word");
  }
  // Moves that read one word then share its gathering from 16 rows, which is the slow part.
  std::sort(moves_.begin(), moves_.end(), [](const BitMove& a, const BitMove& b) { return a.at < b.at; });
}

void Retiler::run(const uint8_t* rows, size_t row_count, size_t row_bytes, uint8_t* panels, size_t panel_count,
                  size_t panel_bytes, size_t at) const {
  const size_t blocks = row_bytes / block_bytes_;
  require(row_count == panel_count * kLanes && row_bytes % block_bytes_ == 0,
          "the rows are not whole panels of blocks");
  require(at <= panel_bytes && divide_up(blocks * block_tiles_, 4) * 32 * bits_ <= panel_bytes - at,
          "the codes do not fit their panel");
  Tile flipped;
  flipped.fill(flip_);
  for (size_t panel = 0; panel < panel_count; ++panel) {
    uint8_t* out = panels + panel * panel_bytes + at;
    Tile tiles[kMaxBlockTiles + 3];
    int held = 0;  // A block of 8 factors fills only half of a unit.
    for (size_t block = 0; block < blocks; ++block) {
      const uint8_t* first_row = rows + panel * kLanes * row_bytes + block * block_bytes_;
      std::fill_n(tiles + held, block_tiles_, flipped);
      for (auto move = moves_.begin(); move != moves_.end();) {
        const int byte = move->at;
        Tile words;
        for (int row = 0; row < kLanes; ++row) std::memcpy(&words[row], first_row + row * row_bytes + byte, 4);
        for (; move != moves_.end() && move->at == byte; ++move) move_bits(words, *move, tiles[held + move->tile]);
      }
      const int ready = (held + block_tiles_) / 4 * 4;
      for (int tile = 0; tile < ready; tile += 4) out = pack_unit(tiles + tile, bits_, out);
      held += block_tiles_ - ready;
      if (ready) std::copy_n(tiles + ready, held, tiles);
    }
    if (held) {
      std::fill(tiles + held, tiles + 4, Tile{});
      pack_unit(tiles, bits_, out);
    }
  }
}

}  // namespace nspeed
