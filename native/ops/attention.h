// Causal attention: normalises Q and K and turns them by rope, appends K and V to the cache, and attends over the
// cache.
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
  int window;                                 // How many positions a query sees, or 0 for all.
  float softcap;                              // 0 for none.
  std::vector<float> slopes;                  // ALiBi: one per head, or none.
  std::optional<NormWeights> q_norm, k_norm;  // Of each head, before rope.
};

// Takes its share of each page of `cache`.
std::unique_ptr<Op> make_attention(View q, View k, View v, const AttentionShape& shape, KvCache& cache, View out);

}  // namespace nspeed
