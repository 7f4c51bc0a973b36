// A matmul with a separate matrix for each head, as MLA's absorbed key and value projections need.
#pragma once

#include <memory>

#include "ops/op.h"

namespace nspeed {

// The weight holds the heads' matrices one below the other. Each multiplies the start of its head of x. What is left of
// that head is copied to the start of the output's head, and the product follows it.
std::unique_ptr<Op> make_head_linear(View x, const Weight& weight, int heads, View out);

}  // namespace nspeed
