// The Python bindings. nspeed/_native.pyi states the same interface with types.
#include "bindings/keep_alive.h"
#include "bindings/quantizer.h"
#include "dispatch.h"
#include "probe.h"
#include "retile.h"

using namespace nspeed;
using namespace nspeed::bindings;

namespace {

// The arrays point into a program's memory, and keep it alive.
void bind_cache(nb::class_<Program>& program) {
  using Bytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;
  const auto view = [](const Memory& memory) { return Bytes(memory.data(), {memory.size()}); };
  program.def_prop_ro("page_bytes", [](Program& self) { return self.executor.cache().page_bytes(); });
  program.def_prop_ro("window_page_bytes", [](Program& self) { return self.executor.cache().window_page_bytes(); });
  program.def_prop_ro("window", [](Program& self) { return self.executor.cache().window(); });
  program.def(
      "add_page", [](Program& self, bool windowed) { return self.executor.cache().add_page(windowed); },
      nb::arg("windowed") = false);
  program.def("remove_page", [](Program& self, int page) { self.executor.cache().remove_page(page); });
  program.def(
      "copy_page",
      [](Program& self, int from, int to, int tokens) { self.executor.cache().copy_page(from, to, tokens); },
      nb::arg("source"), nb::arg("target"), nb::arg("tokens") = kPageTokens, Unlocked());
  program.def(
      "page_memory", [view](Program& self, int page) { return view(self.executor.cache().memory(page)); },
      nb::rv_policy::reference_internal);
  program.def("adopt_page", [](Program& self, int page, int tokens) { self.executor.cache().adopt(page, tokens); });

  program.def_prop_ro("state_bytes", [](Program& self) { return self.executor.states().bytes(false); });
  program.def_prop_ro("log_bytes", [](Program& self) { return self.executor.states().bytes(true); });
  program.def("add_state", [](Program& self, bool log) { return self.executor.states().add(log); });
  program.def("remove_state", [](Program& self, int state) { self.executor.states().remove(state); });
  program.def("state_length", [](Program& self, int state) { return self.executor.states().at(state).length; });
  program.def(
      "state_memory", [view](Program& self, int state) { return view(self.executor.states().at(state).memory); },
      nb::rv_policy::reference_internal);
  program.def("adopt_state",
              [](Program& self, int state, int length) { self.executor.states().set_length(state, length); });
}

void bind_program(nb::module_& m) {
  nb::class_<Program> program(m, "Program");
  program.def("__init__",
              [](Program* self, const std::string& isa, int threads, CacheType cache, std::vector<int> widths) {
                new (self) Program{{}, Executor(isa, threads, cache, std::move(widths))};
              });
  bind_ops(m, program);
  bind_ranks(m, program);
  bind_cache(program);
  program.def("free_buffers", [](Program& self) { self.executor.free_buffers(); });
  program.def("pin_threads", [](Program& self, const std::vector<int>& cpus) { self.executor.pool().pin(cpus); });
  program.def(
      "run",
      [](Program& self, const std::vector<HeldRequest>& held, const FloatMatrix& out, bool timed,
         const std::optional<FloatMatrix>& hidden) {
        const int width = self.executor.output_width();
        require(out.shape(1) == static_cast<size_t>(width), "the output has the wrong width");
        require(!hidden || hidden->shape(0) == out.shape(0), "the hidden states have the wrong number of rows");
        const Rows states = hidden ? Rows{hidden->data(), static_cast<ptrdiff_t>(hidden->shape(1))} : Rows{};
        std::vector<Request> requests;
        for (const HeldRequest& one : held) requests.push_back(one.request);
        const nb::gil_scoped_release unlocked;
        return self.executor.run(requests, {out.data(), width}, states, out.shape(0), timed);
      },
      nb::arg("requests"), nb::arg("out").noconvert(), nb::arg("timed"), nb::arg("hidden").noconvert() = nb::none());
}

void bind_retiler(nb::module_& m) {
  using Rows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  using Panels = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  const auto run = [](const Retiler& self, const Rows& rows, const Panels& panels, size_t at) {
    const nb::gil_scoped_release unlocked;
    self.run(rows.data(), rows.shape(0), rows.shape(1), panels.data(), panels.shape(0), panels.shape(1), at);
  };
  nb::class_<BitMove>(m, "BitMove").def(nb::init<int, int, int, int, int, int>());
  nb::class_<Retiler>(m, "Retiler")
      .def(nb::init<int, int, int, int, std::vector<BitMove>>())
      .def("run", run, nb::arg("rows"), nb::arg("panels").noconvert(), nb::arg("at"));
}

nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> interleaved_copy(const ByteArray& data) {
  auto memory = std::make_unique<Memory>(data.size());
  memory->interleave();
  uint8_t* const bytes = memory->data();
  std::copy_n(data.data(), data.size(), bytes);
  const nb::capsule owner(memory.release(), [](void* held) noexcept { delete static_cast<Memory*>(held); });
  return {bytes, {data.size()}, owner};
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // A model that is still open at exit is no fault.
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("LOG_TOKENS") = kLogTokens;
  bind_enums(m);
  bind_operands(m);
  bind_program(m);
  bind_quantizer(m);
  bind_retiler(m);
  m.def("interleaved_copy", &interleaved_copy);
  m.def("available_isas", &available_isas);
  m.def("measure_read_rate", &measure_read_rate, Unlocked());
  m.def("measure_int8_rate", &measure_int8_rate, Unlocked());
}
