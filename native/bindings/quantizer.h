#pragma once

#include "bindings/keep_alive.h"

namespace nspeed::bindings {

void bind_quantizer(nb::module_& m);

}  // namespace nspeed::bindings
