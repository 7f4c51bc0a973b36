// Causal attention: turns Q and K by rope, appends K and V to the cache, and attends over the cache.
#pragma once

#include <memory>

#include "kv_cache.h"
#include "ops/op.h"

namespace nspeed {

struct AttentionShape {
  int heads, kv_heads;
  float scale;
  std::optional<View> angles;  // Without them there is no rope.
  bool interleaved;
};

// Takes its share of each page of `cache`.
std::unique_ptr<Op> make_attention(View q, View k, View v, const AttentionShape& shape, KvCache& cache, View out);

}  // namespace nspeed
