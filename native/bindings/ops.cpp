// The methods that add an op to a program.
#include "bindings/keep_alive.h"
#include "ops/experts.h"
#include "ops/head_linear.h"
#include "ops/pooling.h"
#include "ops/recurrent.h"
#include "ops/rowwise.h"

namespace nspeed::bindings {
namespace {

void bind_row_steps(nb::module_& m, nb::class_<Program>& program) {
  nb::class_<RowSteps>(m, "RowSteps")
      .def(nb::init<>())
      .def("clip", &add_clip)
      .def("concat", &add_concat)
      .def("norm", &add_norm)
      .def("rope", &add_rope)
      .def(
          "elementwise",
          [](RowSteps& self, View x, View out, Activation activation, float limit, float scale,
             std::optional<View> factor,
             std::optional<View> addend) { add_elementwise(self, x, {activation, limit, scale}, factor, addend, out); },
          nb::arg("x"), nb::arg("out"), nb::arg("activation") = Activation::kNone, nb::arg("limit") = 0.f,
          nb::arg("scale") = 1.f, nb::arg("factor") = nb::none(), nb::arg("addend") = nb::none());
  program.def("row_steps", [](Program& self, const RowSteps& steps, bool selected) {
    self.executor.add(make_row_steps(steps), selected);
  });
}

void bind_basic_ops(nb::class_<Program>& program) {
  program.def(
      "embed",
      [](Program& self, const HeldWeight& table, int index, View out, float factor, bool ids_only) {
        self.executor.add(make_embed(table.weight, index, out, factor, ids_only), false);
        self.data.push_back(table.data);
      },
      nb::arg("table"), nb::arg("index"), nb::arg("out"), nb::arg("factor") = 1.f, nb::arg("ids_only") = false);
  program.def("features", [](Program& self, View out) { self.executor.add(make_features(out), false); });
  program.def("extras", [](Program& self, int start, View out) { self.executor.add(make_extras(start, out), false); });
  program.def("rope_angles", [](Program& self, Frequencies frequencies, std::vector<int> indices, View out) {
    self.executor.add(make_rope_angles(std::move(frequencies), std::move(indices), out), false);
  });
  program.def("select", [](Program& self, View x, View out) { self.executor.add(make_select(x, out), true); });
  program.def("pool",
              [](Program& self, View x, Pooling kind, View out) { self.executor.add(make_pool(x, kind, out), true); });
  program.def(
      "hidden",
      [](Program& self, View x, std::optional<NormWeights> norm) {
        self.executor.add(make_hidden(x, std::move(norm)), true);
      },
      nb::arg("x"), nb::arg("norm").none());
  program.def(
      "matmul",
      [](Program& self, View x, std::optional<NormWeights> norm, const std::vector<HeldProduct>& held, bool two_terms,
         bool selected, const RowSteps* prologue) {
        std::vector<Product> products;
        for (const HeldProduct& one : held) {
          products.push_back(one.product);
          self.data.insert(self.data.end(), one.data.begin(), one.data.end());
        }
        self.executor.add(
            make_matmul(x, std::move(norm), std::move(products), two_terms, prologue ? *prologue : RowSteps()),
            selected);
      },
      nb::arg("x"), nb::arg("norm").none(), nb::arg("products"), nb::arg("two_terms"), nb::arg("selected"),
      nb::arg("prologue") = nb::none());
}

void bind_attention(nb::class_<Program>& program) {
  program.def(
      "attention",
      [](Program& self, View q, std::optional<View> k, std::optional<View> v, int heads, int kv_heads, float scale,
         std::optional<View> angles, bool interleaved, View out, int window, float softcap,
         const std::vector<float>& alibi, const std::optional<NormWeights>& q_norm,
         const std::optional<NormWeights>& k_norm, const std::optional<FloatVector>& bias, bool whole_sequences,
         const std::optional<FloatVector>& sinks, bool spans, std::optional<size_t> shares, bool selected,
         bool values_in_keys, const std::optional<NormWeights>& v_norm) {
        const AttentionShape shape = {heads,       kv_heads, scale,          angles, interleaved, window,
                                      softcap,     alibi,    q_norm,         k_norm, copy(bias),  whole_sequences,
                                      copy(sinks), spans,    values_in_keys, v_norm};
        if (shares) {
          require(!k && !v && *shares < self.cached.size(), "no earlier layer has such a cache");
          self.executor.add(make_shared_attention(q, self.cached[*shares], shape, selected, out), selected);
          return *shares;
        }
        require(k && v && !selected, "attention that stores needs the keys and values of all tokens");
        StoredHeads stored;
        self.executor.add(make_attention(q, *k, *v, shape, self.executor.cache(), stored, out), false);
        self.cached.push_back(stored);
        return self.cached.size() - 1;
      },
      nb::arg("q"), nb::arg("k").none(), nb::arg("v").none(), nb::arg("heads"), nb::arg("kv_heads"), nb::arg("scale"),
      nb::arg("angles").none(), nb::arg("interleaved"), nb::arg("out"), nb::arg("window") = 0, nb::arg("softcap") = 0.f,
      nb::arg("alibi") = std::vector<float>(), nb::arg("q_norm") = nb::none(), nb::arg("k_norm") = nb::none(),
      nb::arg("bias") = nb::none(), nb::arg("whole_sequences") = false, nb::arg("sinks") = nb::none(),
      nb::arg("spans") = false, nb::arg("shares") = nb::none(), nb::arg("selected") = false,
      nb::arg("values_in_keys") = false, nb::arg("v_norm") = nb::none());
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
      [](Program& self, View x, const FloatVector& weights, const std::optional<FloatVector>& bias,
         Activation activation, View out) {
        self.executor.add(make_conv(x, copy(weights), copy(bias), activation, self.executor.states(), out), false);
      },
      nb::arg("x"), nb::arg("weights"), nb::arg("bias").none(), nb::arg("activation"), nb::arg("out"));
  program.def("scan", [](Program& self, View x, View step, View b, View c, const FloatVector& rates,
                         const FloatVector& skip, View out) {
    self.executor.add(make_scan(x, step, b, c, copy(rates), copy(skip), self.executor.states(), out), false);
  });
  program.def(
      "delta_rule", [](Program& self, View q, View k, View v, View step, View strength, const FloatVector& rates,
                       const FloatVector& step_bias, int key_heads, bool tiled, float eps, View out) {
        const ScanHeads heads = {copy(rates), copy(step_bias), key_heads, tiled};
        self.executor.add(make_delta_rule(q, k, v, step, strength, heads, eps, self.executor.states(), out), false);
      });
  program.def("ssd", [](Program& self, View x, View step, View b, View c, const FloatVector& rates,
                        const FloatVector& step_bias, const FloatVector& skip, int groups, View out) {
    const ScanHeads heads = {copy(rates), copy(step_bias), groups, false};
    self.executor.add(make_ssd(x, step, b, c, heads, copy(skip), self.executor.states(), out), false);
  });
}

void bind_stacked_ops(nb::module_& m, nb::class_<Program>& program) {
  using Values = std::vector<float>;
  using Bias = const std::optional<FloatVector>&;
  nb::class_<Routing>(m, "Routing").def(nb::init<int, bool, bool, float, int, int, int, Values, Values, Values>());
  nb::class_<Gating>(m, "Gating").def(nb::init<float, float, float>());
  program.def(
      "experts",
      [](Program& self, View x, std::optional<NormWeights> norm, const HeldWeight& router, const Routing& routing,
         const HeldWeight* gate, const HeldWeight* up, const HeldWeight& down, Activation activation,
         std::optional<View> addend, View out, bool selected, std::optional<Division> inner,
         std::optional<View> router_input, Bias gate_bias, Bias up_bias, Bias down_bias, std::optional<Gating> gating) {
        require(gate || (up && !gate_bias), "experts without a gate need an up matrix, and have no gate's bias");
        const int count = router.weight.rows, parts = up ? 1 : 2;
        const HeldWeight &first = gate ? *gate : *up, &second = up ? *up : *gate;
        Mixture mixture = {router.weight,
                           routing,
                           Stack::of(first.weight, count, 0, parts),
                           {},
                           Stack::of(down.weight, count),
                           activation,
                           std::move(inner),
                           router_input,
                           copy(gate ? gate_bias : up_bias),
                           {},
                           copy(down_bias),
                           gating};
        if (gate) {
          mixture.up = Stack::of(second.weight, count, parts - 1, parts);
          mixture.up_bias = copy(up_bias);
        }
        self.executor.add(make_experts(x, std::move(norm), std::move(mixture), addend, out), selected);
        self.data.insert(self.data.end(), {router.data, first.data, second.data, down.data});
      },
      nb::arg("x"), nb::arg("norm").none(), nb::arg("router"), nb::arg("routing"), nb::arg("gate").none(),
      nb::arg("up").none(), nb::arg("down"), nb::arg("activation"), nb::arg("addend").none(), nb::arg("out"),
      nb::arg("selected"), nb::arg("inner") = nb::none(), nb::arg("router_input") = nb::none(),
      nb::arg("gate_bias") = nb::none(), nb::arg("up_bias") = nb::none(), nb::arg("down_bias") = nb::none(),
      nb::arg("gating") = nb::none());
  program.def("head_linear", [](Program& self, View x, const HeldWeight& weight, int heads, View out, bool selected) {
    self.executor.add(make_head_linear(x, weight.weight, heads, out), selected);
    self.data.push_back(weight.data);
  });
}

}  // namespace

void bind_ops(nb::module_& m, nb::class_<Program>& program) {
  bind_row_steps(m, program);
  bind_basic_ops(program);
  bind_attention(program);
  bind_stacked_ops(m, program);
  bind_cross_attention(program);
  bind_recurrence(program);
}

}  // namespace nspeed::bindings
