// Walks a weight in blocks of 64 rows x 256 inputs, and unpacks them to bytes, for every kernel of many tokens.
#pragma once

#include "kernels/int8_tile.h"

namespace nspeed::NS_ISA {

// Calls body(block, its bytes) for each super-group of the panels' inputs, in order.
template <class Body>
NS_INLINE void for_each_block(const Weight& w, Panels panels, int group, Body&& body) {
  const int columns = ceil_div(w.columns, kLanes) * kLanes;
  Int8Block block(w, panels.count);
  block.lookahead = Lookahead(w, panels.count, kAheadInputs);
  ByteCodes bytes;
  for (block.start = 0; block.start < columns; block.start = block.stop) {
    block.stop = lesser(block.start + kSuperGroup, columns);
    for (int p = 0; p < panels.count; ++p) {
      const uint8_t* panel = panel_data(w, panels.first + p);
      block.codes[p] = panel + w.codes_at + block.start / kLanes * w.unit_bytes;
      block.lookahead.fetch_scales(panel, block.start, block.stop);
      expand_scales(w, panel, block.start, block.stop, group, block.groups[p]);
      unpack_bytes(w, block.codes[p], block.stop - block.start, bytes.panels[p]);
    }
    body(block, bytes);
  }
}

// Fetches the next block's codes in slices between the tiles, so that their latency hides behind them.
class NextCodes {
 public:
  NS_INLINE NextCodes(const Weight& w, const Int8Block& block, int slices)
      : panels_(block.panels),
        left_(kSuperGroup / kLanes * w.unit_bytes),
        at_(block.lookahead.after(block.start, block.stop)) {
    slice_ = ceil_div(left_, slices * kCacheLine) * kCacheLine;
    for (int p = 0; p < panels_; ++p) codes_[p] = block.codes[p];
  }

  NS_INLINE void fetch_slice() {
    for (int p = 0; p < panels_ && left_ > 0; ++p) prefetch_range(codes_[p], at_, slice_);
    at_ += slice_;
    left_ -= slice_;
  }

 private:
  const uint8_t* codes_[kBlockPanels];
  int panels_, left_, slice_;
  size_t at_;
};

}  // namespace nspeed::NS_ISA
