// Attention: applies the QK norm and RoPE, appends K and V to the paged KV cache, and attends over the cache.
// A later layer may attend over the same cache, and store nothing.
// In cross-attention, an encoder stores K and V once, and the decoder attends over the encoder's cache.
#pragma once

#include <memory>

#include "kv_cache.h"
#include "ops/op.h"

namespace nspeed {

struct AttentionShape {
  int heads, kv_heads;
  float scale;
  std::optional<View> angles;  // Without them there is no RoPE.
  bool interleaved;
  int window;                                 // The sliding window, to both sides, or 0 for none.
  float softcap;                              // 0 for none.
  std::vector<float> slopes;                  // ALiBi: one per head, or none.
  std::optional<NormWeights> q_norm, k_norm;  // Of each head, before RoPE.
  std::vector<float> bias =
      {};  // Relative position bias, if any: [head][key's position - query's], from -reach to reach.
  bool whole_sequences = false;   // No later step needs the keys and values, as in an encoder.
  std::vector<float> sinks = {};  // One per head, or none: a score that joins the softmax and has no value.
  bool spans = false;             // The tokens of a span also see its later ones.
  bool values_in_keys = false;    // Each value is the end of its key as that is stored, so only keys are cached.
  std::optional<NormWeights> v_norm = {};  // Of each head.
};

// Where the pages hold the keys and values of one layer.
struct StoredHeads {
  HeadCache first;
  int count;
  int window = 0;
};

// Reserves room for its keys and values in each page of `cache`. `stored` says where.
std::unique_ptr<Op> make_attention(View q, View k, View v, const AttentionShape& shape, KvCache& cache,
                                   StoredHeads& stored, View out);

// Attends over what an earlier op of the step has stored. If `selected`, Q has only the step's selected rows.
std::unique_ptr<Op> make_shared_attention(View q, const StoredHeads& stored, const AttentionShape& shape, bool selected,
                                          View out);

// Stores an encoder's keys and values for cross-attention. `stored` says where in each page of `cache`.
std::unique_ptr<Op> make_store(View k, View v, int kv_heads, KvCache& cache, StoredHeads& stored);

// Cross-attention: each query attends to all of the encoder's rows for its sequence.
std::unique_ptr<Op> make_cross_attention(View q, const StoredHeads& stored, int heads, float scale, View out);

}  // namespace nspeed
