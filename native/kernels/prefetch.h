// What to prefetch while a tiled weight is read from memory.
//
// Each panel is a stream, and it is too short for the hardware to follow: at 4 bits, 2,048 inputs take 16 kB. So near
// the end of a panel, the prefetches carry on into the same panel of the next block.
#pragma once

#include "kernels/support.h"

namespace nspeed::NS_ISA {

// At 4 bits this is 2 kB. Half as far leaves the memory idle, and twice as far only lengthens its queue.
constexpr int kAheadInputs = 256;

// Into the L2 cache if it is far ahead, and otherwise into the L1 cache.
template <bool Far>
NS_INLINE void prefetch_codes(const void* base, size_t ahead, int bytes) {
  for (int at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead + at), 0, Far ? 2 : 3);
  }
}

class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Weight& w, int panels, int inputs) : next_block_(panels * w.panel_bytes) {
    const int columns = ceil_div(w.columns, kLanes) * kLanes;
    columns_ = columns;
    input_bytes_ = w.unit_bytes / kLanes;
    bytes_ = lesser(inputs, columns) * input_bytes_;
    turn_ = columns - inputs;
    jump_ = next_block_ - columns * input_bytes_;
    scale_lines_ = ((w.codes_at / kCacheLine + 1) << kFractionBits) / columns + 1;
  }

  // From now on `codes` gives `bytes`, and from input `turn` on `jump` more.
  NS_INLINE void aim(size_t bytes, int turn, size_t jump) { bytes_ = bytes, turn_ = turn, jump_ = jump; }

  // How many bytes past the codes of input k to prefetch.
  NS_INLINE size_t codes(int k) const { return bytes_ + (k < turn_ ? 0 : jump_); }

  // How many bytes past the codes of inputs [start, stop) those that follow them begin.
  NS_INLINE size_t after(int start, int stop) const {
    return (stop - start) * input_bytes_ + (stop < columns_ ? 0 : jump_);
  }

  // The scales and offsets come first in a panel. This fetches the next block's, in step with inputs [start, stop).
  NS_INLINE void fetch_scales(const uint8_t* panel, int start, int stop) const {
    for (size_t line = start * scale_lines_ >> kFractionBits; line < stop * scale_lines_ >> kFractionBits; ++line) {
      prefetch(panel, next_block_ + line * kCacheLine);
    }
  }

 private:
  static constexpr int kFractionBits = 16;
  int columns_, turn_;
  size_t next_block_, input_bytes_, bytes_, jump_;
  size_t scale_lines_;  // Per input, in fixed point.
};

}  // namespace nspeed::NS_ISA
