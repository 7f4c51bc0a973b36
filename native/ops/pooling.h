// Pooling: one row for a whole sequence, as embedders and rerankers end with.
#pragma once

#include <memory>

#include "ops/op.h"

namespace nspeed {

enum class Pooling { kFirst, kLast, kMean, kMax, kMeanSqrtLength, kWeightedMean };

// Row i of `out` pools the rows of sequence i, from its `pool_start` on. Each sequence is whole, and selects one row.
std::unique_ptr<Op> make_pool(View x, Pooling kind, View out);

}  // namespace nspeed
