// The memory of the KV cache: numbered pages that each hold kPageTokens tokens of every layer.
// Which sequence uses which page is decided in nspeed/runtime/kv_cache.py.
#pragma once

#include <algorithm>
#include <vector>

#include "check.h"
#include "kernels/api.h"
#include "system.h"

namespace nspeed {

class KvCache {
 public:
  explicit KvCache(Number number) : number_(number) {
    require(number == Number::kF32 || number == Number::kF16, "the cache holds f32 or f16");
  }

  Number number() const { return number_; }
  size_t page_bytes() const { return page_bytes_; }

  // Sets `bytes` of every page aside, and returns where they start.
  size_t claim(size_t bytes) {
    require(pages_.empty(), "the cache is already in use");
    page_bytes_ += bytes;
    return page_bytes_ - bytes;
  }

  int add_page() {
    pages_.emplace_back(page_bytes_);
    return static_cast<int>(pages_.size()) - 1;
  }

  uint8_t* page(int index) const {
    require(index >= 0 && static_cast<size_t>(index) < pages_.size(), "there is no such page");
    return pages_[index].data();
  }

  void copy_page(int from, int to) {
    require(from != to, "a page cannot be copied onto itself");
    std::copy_n(page(from), page_bytes_, page(to));
  }

 private:
  Number number_;
  size_t page_bytes_ = 0;
  std::vector<Memory> pages_;
};

}  // namespace nspeed
