// Attention: normalises Q and K and turns them by rope, appends K and V to the cache, and attends over the cache.
// In cross-attention, an encoder stores K and V once, and the decoder attends over the encoder's cache.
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
  std::vector<float> bias = {};               // None, or [head][key's position - query's], from -reach to reach.
  bool whole_sequences = false;               // No later step needs the keys and values, as in an encoder.
};

// Where an encoder's pages hold the keys and values for one cross-attention.
struct StoredHeads {
  HeadCache first;
  int count;
};

// Takes its share of each page of `cache`.
std::unique_ptr<Op> make_attention(View q, View k, View v, const AttentionShape& shape, KvCache& cache, View out);

// Takes its share of each page of `cache`, and says which in `stored`.
std::unique_ptr<Op> make_store(View k, View v, int kv_heads, KvCache& cache, StoredHeads& stored);

// Each query attends to all of its feed's source.
std::unique_ptr<Op> make_cross_attention(View q, const StoredHeads& stored, int heads, float scale, View out);

}  // namespace nspeed
