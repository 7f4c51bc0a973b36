// The values that ops and steps are described with.
#include "bindings/keep_alive.h"
#include "dispatch.h"
#include "ops/pooling.h"
#include "ops/rowwise.h"

namespace nspeed::bindings {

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
      .value("int8_rotated", CacheType::kRotatedInt8)
      .value("fp8_e5m2", CacheType::kE5M2);
  nb::enum_<Pooling>(m, "Pooling")
      .value("cls", Pooling::kFirst)
      .value("last", Pooling::kLast)
      .value("mean", Pooling::kMean)
      .value("max", Pooling::kMax)
      .value("mean_sqrt_len", Pooling::kMeanSqrtLength)
      .value("weighted_mean", Pooling::kWeightedMean);
  nb::enum_<Compute>(m, "Compute")
      .value("int8", Compute::kInt8)
      .value("f32", Compute::kF32)
      .value("f16", Compute::kF16)
      .value("bf16", Compute::kBF16);
  nb::enum_<CodeMap>(m, "CodeMap")
      .value("linear", CodeMap::kLinear)
      .value("table", CodeMap::kTable)
      .value("e4m3", CodeMap::kE4M3)
      .value("e5m2", CodeMap::kE5M2)
      .value("trellis", CodeMap::kTrellis);
  nb::enum_<Factors>(m, "Factors")
      .value("linear", Factors::kLinear)
      .value("halves", Factors::kHalves)
      .value("e4m3", Factors::kE4M3);
  nb::enum_<Offset>(m, "Offset")
      .value("none", Offset::kNone)
      .value("zero_point", Offset::kZeroPoint)
      .value("float", Offset::kFloat);
  nb::enum_<Scope>(m, "Scope")
      .value("per_batch_ic_block", Scope::kTokenBlock)
      .value("per_batch", Scope::kToken)
      .value("per_ic_block", Scope::kBlock)
      .value("per_tensor", Scope::kTensor)
      .value("static", Scope::kStatic);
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
  nb::class_<GridPoints>(m, "Grid").def(nb::init<std::vector<uint32_t>, int, bool>());
  nb::class_<Coding>(m, "Coding")
      .def(nb::init<int, CodeMap, int, std::vector<float>, int, Offset, int, int>())
      .def("set_factors",
           [](Coding& self, Factors factors, float step) {
             self.factors = factors;
             self.sub_step = step;
           })
      .def("set_grid", [](Coding& self, std::shared_ptr<const GridPoints> grid) { self.grid = std::move(grid); });
  nb::class_<Frequencies>(m, "Frequencies").def(nb::init<std::vector<float>, float, int, std::vector<float>, float>());
  nb::class_<HeldRequest>(m, "Request")
      .def(
          "__init__",
          [](HeldRequest* self, std::vector<int> tokens, int past, int final_length, int outputs,
             std::vector<int> block_table, const std::optional<ConstMatrix>& embeddings,
             std::vector<int> window_block_table) {
            const Rows rows = given_rows(embeddings, tokens.size(), "the embeddings do not fit the tokens");
            new (self) HeldRequest{{std::move(tokens), past, final_length, outputs, std::move(block_table), rows,
                                    std::move(window_block_table)},
                                   embeddings};
          },
          nb::arg("tokens"), nb::arg("past"), nb::arg("final_length"), nb::arg("outputs"), nb::arg("block_table"),
          nb::arg("embeddings") = nb::none(), nb::arg("window_block_table") = std::vector<int>())
      .def("set_states",
           [](HeldRequest& self, int state, int log, int replayed, std::vector<std::pair<int, int>> snapshots) {
             self.request.state = {state, log, replayed};
             self.request.snapshots = std::move(snapshots);
           })
      .def("set_source",
           [](HeldRequest& self, std::vector<int> block_table, int length) {
             self.request.source_block_table = std::move(block_table);
             self.request.source_length = length;
           })
      .def("set_key_ranges",
           [](HeldRequest& self, std::vector<int> firsts, std::vector<int> stops) {
             self.request.firsts = std::move(firsts);
             self.request.stops = std::move(stops);
           })
      .def("set_coordinates",
           [](HeldRequest& self, std::vector<std::vector<int>> axes) { self.request.coordinates = std::move(axes); })
      .def("set_spans",
           [](HeldRequest& self, std::vector<std::pair<int, int>> spans) { self.request.spans = std::move(spans); })
      .def("set_extras",
           [](HeldRequest& self, const ConstMatrix& rows) {
             self.request.extras = given_rows(rows, self.request.tokens.size(), "the extras do not fit the tokens");
             self.extras = rows;
           })
      .def("set_pool_start", [](HeldRequest& self, int start) { self.request.pool_start = start; })
      .def("set_axes",
           [](HeldRequest& self, std::vector<std::vector<int>> axes) { self.request.axes = std::move(axes); });

  nb::class_<InputTransform>(m, "InputTransform")
      .def(
          "__init__",
          [](InputTransform* self, std::vector<int32_t> order, const std::optional<FloatVector>& scales, int hadamard) {
            new (self) InputTransform{std::move(order), copy(scales), hadamard};
          },
          nb::arg("order"), nb::arg("scales").none(), nb::arg("hadamard"));

  nb::class_<HeldWeight>(m, "Weight")
      .def(
          "__init__",
          [](HeldWeight* self, const ByteArray& data, int rows, int columns, Number number, Compute compute,
             const std::optional<Coding>& coding) {
            new (self)
                HeldWeight{coding ? tiled_weight(data.data(), data.size(), rows, columns, number, compute, *coding)
                                  : plain_weight(data.data(), data.size(), rows, columns, number, compute),
                           {data, coding ? coding->grid : nullptr}};
          },
          nb::arg("data").noconvert(), nb::arg("rows"), nb::arg("columns"), nb::arg("number"), nb::arg("compute"),
          nb::arg("coding").none())
      .def("set_transform",
           [](HeldWeight& self, std::shared_ptr<const InputTransform> transform) {
             set_transform(self.weight, *transform);
             self.data.transform = std::move(transform);
           })
      .def("rows", [](const HeldWeight& self, int first,
                      int count) { return HeldWeight{weight_rows(self.weight, first, count), self.data}; })
      .def("leave_headroom", [](HeldWeight& self) { leave_headroom(self.weight); })
      .def("set_rounding",
           [](HeldWeight& self, Scope scope, bool asymmetric, float low, float high) {
             const Kernels& kernels = kernels_for(available_isas().front());  // All give the same sums.
             self.data.sums = std::make_shared<std::vector<float>>(
                 set_rounding(self.weight, kernels, scope, asymmetric, {low, high}));
           })
      .def_prop_ro("operand", [](const HeldWeight& self) {
        const Rounding& rounding = self.weight.rounding;
        return nb::make_tuple(self.weight.compute, activation_group(self.weight),
                              reinterpret_cast<uintptr_t>(self.data.transform.get()), rounding.scope,
                              rounding.asymmetric, rounding.range.low, rounding.range.high, rounding.headroom);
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

}  // namespace nspeed::bindings
