#include "dispatch.h"

#include <stdexcept>

#include "system.h"

namespace nspeed {

// NS_COMPILED_ISAS(X) comes from the build, and lists X(name) for each instruction set, best first.
#include "compiled_isas.h"

#define NS_DECLARE(isa)          \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
NS_COMPILED_ISAS(NS_DECLARE)

#define NS_ADDRESS(isa) &isa::kKernels,
static const Kernels* const kCompiled[] = {NS_COMPILED_ISAS(NS_ADDRESS)};

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Kernels* kernels : kCompiled) {
    if (cpu_supports(kernels->name)) names.emplace_back(kernels->name);
  }
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const Kernels* kernels : kCompiled) {
    if (kernels->name == isa && cpu_supports(isa)) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + isa);
}

}  // namespace nspeed
