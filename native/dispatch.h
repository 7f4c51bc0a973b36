// Chooses among the compiled sets of kernels at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels/api.h"

namespace nspeed {

// The instruction sets that this CPU can run, best first.
std::vector<std::string> available_isas();

const Kernels& kernels_for(const std::string& isa);

}  // namespace nspeed
