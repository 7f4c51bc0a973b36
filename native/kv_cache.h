// The memory of the KV cache: numbered pages that each hold kPageTokens tokens of several layers. Layers with a sliding
// window have pages of their own, which can be given up while the others are kept.
// A page is what vLLM calls a block. The block tables are kept in nspeed/runtime/cache/kv_cache.py.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "kernels/api.h"
#include "memory_layout.h"

namespace nspeed {

class KvCache {
 public:
  explicit KvCache(CacheType type) : type_(type) {}

  CacheType type() const { return type_; }
  // The bytes of kPageTokens tokens in all layers.
  size_t page_bytes() const { return kinds_[0].layout.bytes() + kinds_[1].layout.bytes(); }
  // The part of that which is in the layers with a window.
  size_t window_page_bytes() const { return kinds_[1].layout.bytes(); }
  // The widest window of any layer, or 0.
  int window() const { return window_; }

  // Sets room aside in every page for consecutive heads, and describes the first. A window of 0 is none.
  // Heads that are not whole vectors, or have their values in their keys, take kInt8 in place of kRotatedInt8.
  HeadCache claim(int heads, int key_dim, int value_dim, int window, bool values_in_keys = false);

  // Like `claim`, for keys and values that are not needed after their op. Ops of one shape all get the same room.
  HeadCache borrow(int heads, int key_dim, int value_dim);

  int add_page(bool windowed);
  // Gives its memory back to the system. A later page gets its number.
  void remove_page(int index);
  uint8_t* page(int index, bool windowed) const;

  // Copies at least the first `tokens` tokens.
  void copy_page(int from, int to, int tokens);

  // For a page that goes to a file, or comes from one. After filling its first `tokens` tokens, call `adopt`.
  const Memory& memory(int index) const;
  void adopt(int index, int tokens);

 private:
  struct Kind {
    Layout layout;
    std::vector<std::pair<HeadCache, int>> claims;  // The first head of each, and their number.
  };

  bool is_windowed(int index) const;

  CacheType type_;
  int window_ = 0;
  Kind kinds_[2];  // Without a window, and with one.
  std::map<std::array<int, 3>, HeadCache> lent_;
  std::deque<bool> has_exponents_;  // Of each claim. A deque keeps their addresses.
  std::vector<Memory> pages_;
  std::vector<std::optional<bool>> windowed_;  // Empty for a page that has been removed.
  std::vector<int> removed_;
};

}  // namespace nspeed
