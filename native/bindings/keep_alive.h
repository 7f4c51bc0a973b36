// The core's objects together with the Python arrays that they point into.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "executor.h"
#include "ops/attention.h"
#include "ops/matmul.h"
#include "weight.h"

namespace nspeed::bindings {

namespace nb = nanobind;

using ByteArray = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using FloatVector = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using FloatMatrix = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ConstMatrix = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// What a weight points into.
struct WeightData {
  ByteArray bytes;
  std::shared_ptr<const GridPoints> grid = {};
  std::shared_ptr<const InputTransform> transform = {};
  std::shared_ptr<const std::vector<float>> sums = {};
};

struct HeldWeight {
  Weight weight;
  WeightData data;
};

struct HeldProduct {
  Product product;
  std::vector<WeightData> data;
};

struct HeldRequest {
  Request request;
  std::optional<ConstMatrix> embeddings, extras = {};
};

// The rows that a request brings for its tokens.
inline Rows given_rows(const std::optional<ConstMatrix>& rows, size_t tokens, const char* problem) {
  if (!rows) return {};
  require(rows->shape(0) == tokens && rows->shape(1) > 0 && rows->shape(1) <= kMaxWidth, problem);
  return {const_cast<float*>(rows->data()), static_cast<ptrdiff_t>(rows->shape(1))};
}

struct Program {
  std::vector<WeightData> data;  // Before the executor, so that it outlives it.
  Executor executor;
  std::vector<StoredHeads> stored = {};  // By an encoder, in order.
  const Program* encoder = nullptr;
  std::vector<StoredHeads> cached = {};  // By each `attention`, in order.
};

inline std::vector<float> copy(const std::optional<FloatVector>& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size()) : std::vector<float>();
}

void bind_enums(nb::module_& m);
void bind_operands(nb::module_& m);
void bind_ops(nb::module_& m, nb::class_<Program>& program);
void bind_ranks(nb::module_& m, nb::class_<Program>& program);

}  // namespace nspeed::bindings
