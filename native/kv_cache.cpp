#include "kv_cache.h"

#include <algorithm>

#include "check.h"

namespace nspeed {
namespace {

size_t key_bytes(const HeadCache& head) { return head.key_dim * cached_bytes(head.type); }
size_t value_bytes(const HeadCache& head) {
  return head.values_in_keys ? 0 : head.padded_dim * cached_bytes(head.type);
}
size_t scale_bytes(const HeadCache& head) {
  return (head.values_in_keys ? 1 : 2) * kPageTokens * cached_scale_bytes(head.type);
}

// A head is at the same offset in every page. Were the pages aligned alike, those that attention reads together would
// all compete for the same sets of the CPU's caches. So each starts a little later, by up to 3% of its size.
size_t gap_before(size_t index, size_t bytes) {
  constexpr size_t kLine = 64, kColours = 16, kMostLines = 69;  // Just over a 16th of a way of Zen's L2 cache.
  return index % kColours * std::min(kMostLines, bytes / (32 * kColours * kLine)) * kLine;
}

}  // namespace

HeadCache KvCache::claim(int heads, int key_dim, int value_dim, int window, bool values_in_keys) {
  require(pages_.empty(), "the cache is already in use");
  window_ = std::max(window_, window);
  Kind& kind = kinds_[window > 0];
  const bool stays_plain =
      type_ == CacheType::kRotatedInt8 && (key_dim % kLanes || value_dim % kLanes || values_in_keys);
  HeadCache first = {};
  first.key_dim = key_dim;
  first.value_dim = value_dim;
  first.padded_dim = round_up(value_dim, kLanes);
  first.type = stays_plain ? CacheType::kInt8 : type_;
  first.values_in_keys = values_in_keys;
  first.head_bytes = kPageTokens * (key_bytes(first) + value_bytes(first)) + scale_bytes(first);
  first.offset = kind.layout.add<uint8_t>(heads * first.head_bytes);
  first.has_exponents = &has_exponents_.emplace_back(false);
  kind.claims.emplace_back(first, heads);
  return first;
}

HeadCache KvCache::borrow(int heads, int key_dim, int value_dim) {
  const std::array<int, 3> shape = {heads, key_dim, value_dim};
  if (!lent_.count(shape)) lent_[shape] = claim(heads, key_dim, value_dim, 0);
  return lent_[shape];
}

int KvCache::add_page(bool windowed) {
  const Layout& layout = kinds_[windowed].layout;
  const size_t index = removed_.empty() ? pages_.size() : removed_.back();
  const size_t gap = gap_before(index, layout.bytes());
  Memory memory(gap + layout.bytes());
  memory.skip(gap);
  layout.fence(memory);
  windowed_.resize(std::max(pages_.size(), index + 1));
  pages_.resize(windowed_.size());
  pages_[index] = std::move(memory);
  windowed_[index] = windowed;
  if (!removed_.empty()) removed_.pop_back();
  return static_cast<int>(index);
}

void KvCache::remove_page(int index) {
  is_windowed(index);  // It checks the index.
  removed_.push_back(index);
  pages_[index] = Memory();
  windowed_[index].reset();
}

bool KvCache::is_windowed(int index) const {
  require(index >= 0 && static_cast<size_t>(index) < pages_.size() && windowed_[index].has_value(),
          "there is no such page");
  return *windowed_[index];
}

uint8_t* KvCache::page(int index, bool windowed) const {
  require(is_windowed(index) == windowed, "a page belongs to other layers");
  return pages_[index].data();
}

void KvCache::copy_page(int from, int to, int tokens) {
  require(from != to, "a page cannot be copied onto itself");
  require(tokens >= 0 && tokens <= kPageTokens, "a page has fewer tokens");
  const bool windowed = is_windowed(from);
  const auto copy = [source = page(from, windowed), target = page(to, windowed)](size_t at, size_t bytes) {
    std::copy_n(source + at, bytes, target + at);
  };
  const size_t tiled = round_up(tokens, kLanes);
  for (auto [head, count] : kinds_[windowed].claims) {
    for (; count > 0; --count, head.offset += head.head_bytes) {
      copy(head.offset, tiled * key_bytes(head));
      copy(head.offset + kPageTokens * key_bytes(head), tiled * value_bytes(head));
      copy(head.offset + head.head_bytes - scale_bytes(head), scale_bytes(head));
    }
  }
}

const Memory& KvCache::memory(int index) const {
  is_windowed(index);  // It checks the index.
  return pages_[index];
}

void KvCache::adopt(int index, int tokens) {
  require(tokens >= 0 && tokens <= kPageTokens, "a page has fewer tokens");
  const uint8_t* const data = memory(index).data();
  if (cached_scale_bytes(type_) != 1) return;
  constexpr uint8_t kOne = 127;
  for (auto [head, count] : kinds_[is_windowed(index)].claims) {
    for (; count > 0; --count, head.offset += head.head_bytes) {
      const uint8_t* const scales = data + head.offset + head.head_bytes - scale_bytes(head);
      for (size_t i = 0; i < scale_bytes(head); ++i) {
        *head.has_exponents |= static_cast<int>(i % kPageTokens) < tokens && scales[i] != kOne;
      }
    }
  }
}

}  // namespace nspeed
