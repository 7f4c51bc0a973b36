#include "kv_cache.h"

#include <algorithm>

#include "check.h"

namespace nspeed {
namespace {

size_t bytes_of(CacheType type) {
  return type == CacheType::kF32 ? 4 : type == CacheType::kF16 || type == CacheType::kBF16 ? 2 : 1;
}

size_t scale_bytes(CacheType type) { return type == CacheType::kInt8 ? 2 * kPageTokens * sizeof(float) : 0; }

}  // namespace

HeadCache KvCache::claim(int heads, int head_dim) {
  require(pages_.empty(), "the cache is already in use");
  const int padded_dim = round_up(head_dim, kLanes);
  const size_t bytes = kPageTokens * (head_dim + padded_dim) * bytes_of(type_) + scale_bytes(type_);
  for (int head = 0; head < heads; ++head, page_bytes_ += bytes) {
    heads_.push_back({nullptr, page_bytes_, bytes, head_dim, padded_dim, type_});
  }
  return heads_[heads_.size() - heads];
}

int KvCache::add_page() {
  pages_.emplace_back(page_bytes_);
  return static_cast<int>(pages_.size()) - 1;
}

uint8_t* KvCache::page(int index) const {
  require(index >= 0 && static_cast<size_t>(index) < pages_.size(), "there is no such page");
  return pages_[index].data();
}

void KvCache::copy_page(int from, int to, int tokens) {
  require(from != to, "a page cannot be copied onto itself");
  require(tokens >= 0 && tokens <= kPageTokens, "a page has fewer tokens");
  const auto copy = [source = page(from), target = page(to)](size_t at, size_t bytes) {
    std::copy_n(source + at, bytes, target + at);
  };
  const size_t size = bytes_of(type_);
  for (const HeadCache& head : heads_) {
    copy(head.offset, round_up(tokens, kLanes) * head.head_dim * size);
    copy(head.offset + kPageTokens * head.head_dim * size, tokens * head.padded_dim * size);
    copy(head.offset + head.head_bytes - scale_bytes(type_), scale_bytes(type_));
  }
}

}  // namespace nspeed
