// The memory of the KV cache: numbered pages that each hold kPageTokens tokens of every layer.
// Which sequence uses which page is decided in nspeed/runtime/kv_cache.py.
#pragma once

#include <vector>

#include "kernels/api.h"
#include "system.h"

namespace nspeed {

class KvCache {
 public:
  explicit KvCache(CacheType type) : type_(type) {}

  size_t page_bytes() const { return page_bytes_; }

  // Sets room aside in every page for consecutive heads, and describes the first.
  HeadCache claim(int heads, int head_dim);

  int add_page();
  uint8_t* page(int index) const;

  // Copies at least the first `tokens` tokens.
  void copy_page(int from, int to, int tokens);

 private:
  CacheType type_;
  size_t page_bytes_ = 0;
  std::vector<HeadCache> heads_;
  std::vector<Memory> pages_;
};

}  // namespace nspeed
