// Moves the integers of ggml's blocks into tile order. formats/weights/ggml_blocks.py and formats/weights/codes.py are
// the reference.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace nspeed {

// `width` bits, from bit `low` up, of each of the four integers of one of a block's tiles. They lie `step` bits apart,
// from bit `shift` of the word at byte `at` of the block.
struct BitMove {
  int at, shift, step, width, tile, low;
};

// How one kind of block holds its codes, or its factors.
class Retiler {
 public:
  Retiler(int block_bytes, int count, int bits, int flip, std::vector<BitMove> moves);

  // Reads rows of whole blocks, and writes their packed integers from byte `at` of each panel.
  void run(const uint8_t* rows, size_t row_count, size_t row_bytes, uint8_t* panels, size_t panel_count,
           size_t panel_bytes, size_t at) const;

 private:
  int block_bytes_, block_tiles_, bits_;
  uint32_t flip_;
  std::vector<BitMove> moves_;
};

}  // namespace nspeed
