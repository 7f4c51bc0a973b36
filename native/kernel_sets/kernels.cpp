// Puts an instruction set's kernels together: those of NS_BASE, if it has one, and then each of its own tables.
// The other files here are compiled once per instruction set, with NS_ISA_HEADER naming its vector layer.
#include "kernels/api.h"

#ifdef NS_BASE
namespace nspeed::NS_BASE {
Kernels kernels();
}
#endif

namespace nspeed::NS_ISA {

#define X(table) void add_##table(Kernels&);
NS_TABLES
#undef X

Kernels kernels() {
  Kernels all = {};
#ifdef NS_BASE
  all = NS_BASE::kernels();
#endif
#define X(table) add_##table(all);
  NS_TABLES
#undef X
  return all;
}

}  // namespace nspeed::NS_ISA
