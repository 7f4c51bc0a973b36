// Measures what the hardware can do at best, as a yardstick for the kernels.
#pragma once

#include <string>

namespace nspeed {

// Bytes per second: the best of 1, 2, 4 and 8 streams per thread, with and without prefetching, over `bytes`.
double measure_read_rate(const std::string& isa, int threads, size_t bytes);

// int8 multiplies and adds per second.
double measure_int8_rate(const std::string& isa, int threads);

}  // namespace nspeed
