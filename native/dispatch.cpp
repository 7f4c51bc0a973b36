#include "dispatch.h"

#include <stdexcept>

#include "system.h"

namespace nspeed {

// NS_COMPILED_ISAS(X) comes from the build, and lists X(name) for each instruction set, in order of preference.
#include "compiled_isas.h"

#define NS_DECLARE(isa) \
  namespace isa {       \
  Kernels kernels();    \
  }
NS_COMPILED_ISAS(NS_DECLARE)

// Even filling in a table may use the set's instructions, so it waits until the CPU is known to have them.
#define NS_ENTRY(isa)                             \
  {#isa, [] {                                     \
     static const Kernels table = isa::kernels(); \
     return &table;                               \
   }},
static const struct {
  const char* name;
  const Kernels* (*table)();
} kCompiled[] = {NS_COMPILED_ISAS(NS_ENTRY)};

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const auto& entry : kCompiled) {
    if (cpu_supports(entry.name)) names.emplace_back(entry.name);
  }
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const auto& entry : kCompiled) {
    if (entry.name == isa && cpu_supports(isa) && enable(isa)) return *entry.table();
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + isa);
}

}  // namespace nspeed
