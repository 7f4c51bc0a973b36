// The Python bindings. nspeed/_native.pyi states the same interface with types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "executor.h"
#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/head_linear.h"
#include "ops/matmul.h"
#include "ops/recurrent.h"
#include "ops/rowwise.h"
#include "probe.h"
#include "retile.h"
#include "weight.h"

namespace nb = nanobind;
using namespace nspeed;

namespace {

using ByteArray = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using FloatVector = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using FloatMatrix = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ConstMatrix = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// A weight with the array that it points into.
struct HeldWeight {
  Weight weight;
  ByteArray data;
};

struct HeldProduct {
  Product product;
  std::vector<ByteArray> data;
};

struct HeldRequest {
  Request request;
  std::optional<ConstMatrix> embeddings;
};

struct Program {
  std::vector<ByteArray> data;  // Before the executor, so that it outlives it.
  Executor executor;
  std::vector<StoredHeads> stored = {};  // By an encoder, in order.
  const Program* encoder = nullptr;
};

std::vector<float> copy(const std::optional<FloatVector>& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size()) : std::vector<float>();
}

void bind_enums(nb::module_& m) {
  nb::enum_<Number>(m, "Number")
      .value("f32", Number::kF32)
      .value("f16", Number::kF16)
      .value("bf16", Number::kBF16)
      .value("e8m0", Number::kE8M0);
  nb::enum_<CacheType>(m, "CacheType")
      .value("f32", CacheType::kF32)
      .value("f16", CacheType::kF16)
      .value("bf16", CacheType::kBF16)
      .value("int8", CacheType::kInt8)
      .value("fp8_e5m2", CacheType::kE5M2);
  nb::enum_<Compute>(m, "Compute")
      .value("int8", Compute::kInt8)
      .value("f32", Compute::kF32)
      .value("f16", Compute::kF16)
      .value("bf16", Compute::kBF16);
  nb::enum_<CodeMap>(m, "CodeMap")
      .value("linear", CodeMap::kLinear)
      .value("table", CodeMap::kTable)
      .value("e4m3", CodeMap::kE4M3)
      .value("e5m2", CodeMap::kE5M2);
  nb::enum_<Offset>(m, "Offset")
      .value("none", Offset::kNone)
      .value("zero_point", Offset::kZeroPoint)
      .value("float", Offset::kFloat);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2)
      .value("silu", Activation::kSilu)
      .value("sigmoid", Activation::kSigmoid)
      .value("tanh", Activation::kTanh)
      .value("softcap", Activation::kSoftcap)
      .value("clamp", Activation::kClamp);
}

void bind_operands(nb::module_& m) {
  nb::class_<View>(m, "View").def(nb::init<int, int, int>());
  nb::class_<Coding>(m, "Coding").def(nb::init<int, CodeMap, int, std::vector<float>, int, Offset, int, int>());
  nb::class_<Frequencies>(m, "Frequencies").def(nb::init<std::vector<float>, float, int, std::vector<float>, float>());
  nb::class_<HeldRequest>(m, "Request")
      .def(
          "__init__",
          [](HeldRequest* self, std::vector<int> tokens, int past, int horizon, int outputs, std::vector<int> pages,
             const std::optional<ConstMatrix>& embeddings, std::vector<int> window_pages) {
            Rows rows = {};
            if (embeddings) {
              const size_t width = embeddings->shape(1);
              require(embeddings->shape(0) == tokens.size() && width > 0 && width <= kMaxWidth,
                      "the embeddings do not fit the tokens");
              rows = {const_cast<float*>(embeddings->data()), static_cast<ptrdiff_t>(width)};
            }
            new (self) HeldRequest{
                {std::move(tokens), past, horizon, outputs, std::move(pages), rows, std::move(window_pages)},
                embeddings};
          },
          nb::arg("tokens"), nb::arg("past"), nb::arg("horizon"), nb::arg("outputs"), nb::arg("pages"),
          nb::arg("embeddings") = nb::none(), nb::arg("window_pages") = std::vector<int>())
      .def("set_states",
           [](HeldRequest& self, int state, std::vector<std::pair<int, int>> saves) {
             self.request.state = state;
             self.request.saves = std::move(saves);
           })
      .def("set_source",
           [](HeldRequest& self, std::vector<int> pages, int length) {
             self.request.source_pages = std::move(pages);
             self.request.source_length = length;
           })
      .def("set_sights",
           [](HeldRequest& self, std::vector<int> firsts, std::vector<int> stops) {
             self.request.firsts = std::move(firsts);
             self.request.stops = std::move(stops);
           })
      .def("set_axes",
           [](HeldRequest& self, std::vector<std::vector<int>> axes) { self.request.axes = std::move(axes); });

  nb::class_<HeldWeight>(m, "Weight")
      .def(
          "__init__",
          [](HeldWeight* self, const ByteArray& data, int rows, int columns, Number number, Compute compute,
             const std::optional<Coding>& coding) {
            new (self)
                HeldWeight{coding ? tiled_weight(data.data(), data.size(), rows, columns, number, compute, *coding)
                                  : plain_weight(data.data(), data.size(), rows, columns, number, compute),
                           data};
          },
          nb::arg("data").noconvert(), nb::arg("rows"), nb::arg("columns"), nb::arg("number"), nb::arg("compute"),
          nb::arg("coding").none())
      .def_prop_ro("operand", [](const HeldWeight& self) {
        return nb::make_tuple(self.weight.compute, activation_group(self.weight));
      });

  nb::class_<NormWeights>(m, "Norm").def(
      "__init__",
      [](NormWeights* self, const FloatVector& weight, const std::optional<FloatVector>& bias, float eps, bool center,
         int head_dim) { new (self) NormWeights{copy(weight), copy(bias), eps, center, head_dim}; },
      nb::arg("weight"), nb::arg("bias").none(), nb::arg("eps"), nb::arg("center"), nb::arg("head_dim") = 0);

  nb::class_<HeldProduct>(m, "Product")
      .def(
          "__init__",
          [](HeldProduct* self, const HeldWeight& weight, const std::optional<FloatVector>& bias, Activation activation,
             const HeldWeight* factor, const std::optional<FloatVector>& factor_bias, std::optional<View> addend,
             View out, float limit, float scale) {
            new (self)
                HeldProduct{{{weight.weight, copy(bias)}, {activation, limit, scale}, {}, addend, out}, {weight.data}};
            if (!factor) return;
            self->product.factor = Affine{factor->weight, copy(factor_bias)};
            self->data.push_back(factor->data);
          },
          nb::arg("weight"), nb::arg("bias").none(), nb::arg("activation"), nb::arg("factor").none(),
          nb::arg("factor_bias").none(), nb::arg("addend").none(), nb::arg("out"), nb::arg("limit") = 0.f,
          nb::arg("scale") = 1.f);
}

void bind_ops(nb::class_<Program>& program) {
  program.def(
      "embed",
      [](Program& self, const HeldWeight& table, int index, View out, float factor) {
        self.executor.add(make_embed(table.weight, index, out, factor), false);
        self.data.push_back(table.data);
      },
      nb::arg("table"), nb::arg("index"), nb::arg("out"), nb::arg("factor") = 1.f);
  program.def("rope_angles", [](Program& self, Frequencies frequencies, int index, View out) {
    self.executor.add(make_rope_angles(std::move(frequencies), index, out), false);
  });
  program.def("select", [](Program& self, View x, View out) { self.executor.add(make_select(x, out), true); });
  program.def(
      "hidden",
      [](Program& self, View x, std::optional<NormWeights> norm) {
        self.executor.add(make_hidden(x, std::move(norm)), true);
      },
      nb::arg("x"), nb::arg("norm").none());
  program.def(
      "norm",
      [](Program& self, View x, NormWeights norm, View out, bool selected, std::optional<View> addend) {
        self.executor.add(make_norm(x, std::move(norm), addend, out), selected);
      },
      nb::arg("x"), nb::arg("norm"), nb::arg("out"), nb::arg("selected"), nb::arg("addend") = nb::none());
  program.def("rope", [](Program& self, View x, View angles, int head_dim, bool interleaved, View out, bool selected) {
    self.executor.add(make_rope(x, angles, head_dim, interleaved, out), selected);
  });
  program.def(
      "elementwise",
      [](Program& self, View x, Activation activation, std::optional<View> factor, std::optional<View> addend, View out,
         bool selected, float limit, float scale) {
        self.executor.add(make_elementwise(x, {activation, limit, scale}, factor, addend, out), selected);
      },
      nb::arg("x"), nb::arg("activation"), nb::arg("factor").none(), nb::arg("addend").none(), nb::arg("out"),
      nb::arg("selected"), nb::arg("limit") = 0.f, nb::arg("scale") = 1.f);
  program.def(
      "matmul",
      [](Program& self, View x, std::optional<NormWeights> norm, const std::vector<HeldProduct>& held, bool two_terms,
         bool selected) {
        std::vector<Product> products;
        for (const HeldProduct& one : held) {
          products.push_back(one.product);
          self.data.insert(self.data.end(), one.data.begin(), one.data.end());
        }
        self.executor.add(make_matmul(x, std::move(norm), std::move(products), two_terms), selected);
      },
      nb::arg("x"), nb::arg("norm").none(), nb::arg("products"), nb::arg("two_terms"), nb::arg("selected"));
  program.def(
      "attention",
      [](Program& self, View q, View k, View v, int heads, int kv_heads, float scale, std::optional<View> angles,
         bool interleaved, View out, int window, float softcap, const std::vector<float>& alibi,
         const std::optional<NormWeights>& q_norm, const std::optional<NormWeights>& k_norm,
         const std::optional<FloatVector>& bias, bool whole_sequences) {
        const AttentionShape shape = {heads,   kv_heads, scale,  angles, interleaved, window,
                                      softcap, alibi,    q_norm, k_norm, copy(bias),  whole_sequences};
        self.executor.add(make_attention(q, k, v, shape, self.executor.cache(), out), false);
      },
      nb::arg("q"), nb::arg("k"), nb::arg("v"), nb::arg("heads"), nb::arg("kv_heads"), nb::arg("scale"),
      nb::arg("angles").none(), nb::arg("interleaved"), nb::arg("out"), nb::arg("window") = 0, nb::arg("softcap") = 0.f,
      nb::arg("alibi") = std::vector<float>(), nb::arg("q_norm") = nb::none(), nb::arg("k_norm") = nb::none(),
      nb::arg("bias") = nb::none(), nb::arg("whole_sequences") = false);
}

void bind_cross_attention(nb::class_<Program>& program) {
  program.def(
      "__init__",
      [](Program* self, Program& encoder, std::vector<int> widths) {
        new (self) Program{{}, Executor(encoder.executor, std::move(widths)), {}, &encoder};
      },
      nb::keep_alive<1, 2>());
  program.def("store", [](Program& self, View k, View v, int kv_heads) {
    StoredHeads stored;
    self.executor.add(make_store(k, v, kv_heads, self.executor.cache(), stored), false);
    self.stored.push_back(stored);
  });
  program.def("cross_attention", [](Program& self, View q, size_t store, int heads, float scale, View out) {
    require(self.encoder && store < self.encoder->stored.size(), "the encoder stores no such keys");
    self.executor.add(make_cross_attention(q, self.encoder->stored[store], heads, scale, out), false);
  });
}

void bind_recurrence(nb::class_<Program>& program) {
  program.def("unfold", [](Program& self, View x, int taps, View out) {
    self.executor.add(make_unfold(x, taps, self.executor.states(), out), false);
  });
  program.def(
      "conv",
      [](Program& self, View x, const FloatVector& weights, const std::optional<FloatVector>& bias, View out) {
        self.executor.add(make_conv(x, copy(weights), copy(bias), self.executor.states(), out), false);
      },
      nb::arg("x"), nb::arg("weights"), nb::arg("bias").none(), nb::arg("out"));
  program.def("scan", [](Program& self, View x, View step, View b, View c, const FloatVector& rates,
                         const FloatVector& skip, View out) {
    self.executor.add(make_scan(x, step, b, c, copy(rates), copy(skip), self.executor.states(), out), false);
  });
  program.def_prop_ro("state_bytes", [](Program& self) { return self.executor.states().bytes(); });
  program.def("add_state", [](Program& self) { return self.executor.states().add(); });
}

void bind_stacked_ops(nb::module_& m, nb::class_<Program>& program) {
  nb::class_<Routing>(m, "Routing").def(nb::init<int, bool, bool, float, int, int, int, std::vector<float>>());
  program.def(
      "experts",
      [](Program& self, View x, std::optional<NormWeights> norm, const HeldWeight& router, const Routing& routing,
         const HeldWeight& gate, const HeldWeight* up, const HeldWeight& down, Activation activation,
         std::optional<View> addend, View out, bool selected) {
        const int count = router.weight.rows, parts = up ? 1 : 2;
        const HeldWeight& second = up ? *up : gate;
        const Mixture mixture = {router.weight,
                                 routing,
                                 Stack::of(gate.weight, count, 0, parts),
                                 Stack::of(second.weight, count, parts - 1, parts),
                                 Stack::of(down.weight, count),
                                 activation};
        self.executor.add(make_experts(x, std::move(norm), mixture, addend, out), selected);
        self.data.insert(self.data.end(), {router.data, gate.data, second.data, down.data});
      },
      nb::arg("x"), nb::arg("norm").none(), nb::arg("router"), nb::arg("routing"), nb::arg("gate"),
      nb::arg("up").none(), nb::arg("down"), nb::arg("activation"), nb::arg("addend").none(), nb::arg("out"),
      nb::arg("selected"));
  program.def("head_linear", [](Program& self, View x, const HeldWeight& weight, int heads, View out, bool selected) {
    self.executor.add(make_head_linear(x, weight.weight, heads, out), selected);
    self.data.push_back(weight.data);
  });
  program.def("concat", [](Program& self, std::vector<View> parts, View out, bool selected) {
    self.executor.add(make_concat(std::move(parts), out), selected);
  });
}

void bind_program(nb::module_& m) {
  nb::class_<Program> program(m, "Program");
  program.def("__init__",
              [](Program* self, const std::string& isa, int threads, CacheType cache, std::vector<int> widths) {
                new (self) Program{{}, Executor(isa, threads, cache, std::move(widths))};
              });
  bind_ops(program);
  bind_stacked_ops(m, program);
  bind_cross_attention(program);
  bind_recurrence(program);
  program.def_prop_ro("page_bytes", [](Program& self) { return self.executor.cache().page_bytes(); });
  program.def_prop_ro("window", [](Program& self) { return self.executor.cache().window(); });
  program.def(
      "add_page", [](Program& self, bool windowed) { return self.executor.cache().add_page(windowed); },
      nb::arg("windowed") = false);
  program.def(
      "copy_page",
      [](Program& self, int from, int to, int tokens) { self.executor.cache().copy_page(from, to, tokens); },
      nb::arg("source"), nb::arg("target"), nb::arg("tokens") = kPageTokens, Unlocked());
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
  bind_enums(m);
  bind_operands(m);
  bind_program(m);
  bind_retiler(m);
  m.def("interleaved_copy", &interleaved_copy);
  m.def("available_isas", &available_isas);
  m.def("measure_read_rate", &measure_read_rate, Unlocked());
  m.def("measure_int8_rate", &measure_int8_rate, Unlocked());
}
