// What nspeed/quantize/ computes natively. Each call works on one thread, without the GIL.
#include "bindings/quantizer.h"

#include "check.h"
#include "dispatch.h"
#include "quantizer/rounding.h"

namespace nspeed::bindings {
namespace {

using ByteRows = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using SpacedRows = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

int checked_size(size_t size) {
  require(size <= kMaxWidth, "a matrix's shape is out of range");
  return static_cast<int>(size);
}

template <class Matrix>
void require_shape(const Matrix& matrix, size_t rows, size_t columns) {
  require(matrix.shape(0) == rows && matrix.shape(1) == columns, "a matrix has the wrong shape");
}

const float* optional_values(const std::optional<FloatVector>& values, size_t count) {
  require(!values || values->size() == count, "a vector has the wrong length");
  return values ? values->data() : nullptr;
}

Transform checked_transform(const std::optional<FloatVector>& scales, int hadamard, size_t width) {
  require(hadamard == 0 || (hadamard >= kLanes && kDepth % hadamard == 0 && width % hadamard == 0),
          "a Hadamard size is a power of two from 16 to 256 that divides the width");
  return {nullptr, optional_values(scales, width), hadamard};
}

void transform_rows(const std::string& isa, const ConstMatrix& x, const std::optional<FloatVector>& scales,
                    int hadamard, const FloatMatrix& out) {
  const size_t width = checked_size(x.shape(1));
  const Transform transform = checked_transform(scales, hadamard, width);
  require(scales || hadamard, "the transform is empty");
  require_shape(out, x.shape(0), width);
  const Kernels& kernels = kernels_for(isa);
  const nb::gil_scoped_release unlocked;
  for (size_t row = 0; row < x.shape(0); ++row) {
    kernels.transform(transform, x.data() + row * width, static_cast<int>(width), out.data() + row * width);
  }
}

void add_squares(const std::string& isa, const ConstMatrix& x, const FloatVector& factors,
                 const nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>& sums) {
  const int width = checked_size(x.shape(1));
  require(factors.size() == x.shape(0) && sums.size() == x.shape(1), "a vector has the wrong length");
  const Quantizer& kernels = *kernels_for(isa).quantizer;
  const nb::gil_scoped_release unlocked;
  for (size_t row = 0; row < x.shape(0); ++row) {
    kernels.add_squares(x.data() + row * width, width, factors.data()[row], sums.data());
  }
}

void round_matrix(const std::string& isa, const Codebook& book, const ScaleSearch& search, int span, int group,
                  const Feedback* feedback, const std::optional<nb::callable>& finder, const ConstMatrix& weights,
                  const ByteRows& codes, const FloatMatrix& scales, const FloatMatrix& zeros) {
  const int rows = checked_size(weights.shape(0)), columns = checked_size(weights.shape(1));
  require(span > 0 && span <= kMaxWidth, "a span is out of range");
  require_shape(codes, rows, columns);
  require_shape(scales, rows, divide_up(columns, span));
  require_shape(zeros, rows, divide_up(columns, span));
  const auto ask = [&](int first, int count, const float* targets, float* found_scales, float* found_offsets) {
    const nb::gil_scoped_acquire locked;
    nb::ndarray<nb::numpy, const float> given(targets, {weights.shape(0), static_cast<size_t>(count)});
    const auto found = nb::cast<std::pair<ConstMatrix, ConstMatrix>>((*finder)(first, given.cast(nb::rv_policy::copy)));
    for (const auto& [from, to] : {std::pair(&found.first, found_scales), std::pair(&found.second, found_offsets)}) {
      require_shape(*from, rows, divide_up(count, group));
      std::copy_n(from->data(), from->size(), to);
    }
  };
  const Kernels& kernels = kernels_for(isa);
  const nb::gil_scoped_release unlocked;
  round_rows(kernels, {book, search, span, group, feedback, finder ? ScaleFinder(ask) : nullptr, rows, columns,
                       weights.data(), codes.data(), scales.data(), zeros.data()});
}

void bind_byte_matrix(nb::module_& m) {
  const auto set = [](ByteMatrix& self, int index, const SpacedRows& rows, const std::optional<FloatVector>& factors,
                      const std::optional<FloatVector>& scales, int hadamard) {
    require_shape(rows, self.rows_in(index), self.columns());
    require(rows.stride(1) == 1 || rows.shape(1) == 1, "a row is not contiguous");
    const float* const each = optional_values(factors, rows.shape(0));
    const Transform transform = checked_transform(scales, hadamard, self.columns());
    const nb::gil_scoped_release unlocked;
    self.set(index, rows.data(), rows.stride(0), each, transform);
  };
  const auto gram_tile = [](const ByteMatrix& self, int i, int j, float factor, const FloatMatrix& out) {
    require_shape(out, self.columns(), self.columns());
    const nb::gil_scoped_release unlocked;
    self.gram_tile(i, j, factor, out.data());
  };
  nb::class_<ByteMatrix>(m, "ByteMatrix")
      .def("__init__", [](ByteMatrix* self, const std::string& isa, int rows,
                          int columns) { new (self) ByteMatrix(kernels_for(isa), rows, columns); })
      .def("set", set, nb::arg("index"), nb::arg("rows"), nb::arg("factors") = nb::none(),
           nb::arg("scales") = nb::none(), nb::arg("hadamard") = 0)
      .def("gram_tile", gram_tile, nb::arg("i"), nb::arg("j"), nb::arg("factor"), nb::arg("out").noconvert());
}

}  // namespace

void bind_quantizer(nb::module_& m) {
  m.attr("PRODUCT_BLOCK") = kDepth;
  bind_byte_matrix(m);
  nb::class_<Codebook>(m, "Codebook")
      .def("__init__",
           [](Codebook* self, CodeMap map, Offset offset, Number scale, int bits, int bias, float largest_scale,
              const std::vector<float>& values, int path_bit, const std::vector<int>& ring) {
             new (self) Codebook(make_codebook(map, offset, scale, bits, bias, largest_scale, values, path_bit, ring));
           });
  nb::class_<ScaleSearch>(m, "ScaleSearch").def(nb::init<int, float, float, float, float>());
  nb::class_<Feedback>(m, "Feedback")
      .def("__init__",
           [](Feedback* self, std::vector<int32_t> order, const FloatVector& costs, const FloatVector& widening,
              const FloatVector& lower, const std::vector<std::optional<std::shared_ptr<const ByteMatrix>>>& upper) {
             new (self) Feedback{std::move(order), copy(costs), copy(widening), copy(lower), {}};
             for (const auto& part : upper) self->upper.push_back(part.value_or(nullptr));
           });
  m.def("round_rows", &round_matrix, nb::arg("isa"), nb::arg("book"), nb::arg("search"), nb::arg("span"),
        nb::arg("group"), nb::arg("feedback").none(), nb::arg("finder").none(), nb::arg("weights"),
        nb::arg("codes").noconvert(), nb::arg("scales").noconvert(), nb::arg("zeros").noconvert());
  m.def("transform_rows", &transform_rows, nb::arg("isa"), nb::arg("x"), nb::arg("scales").none(), nb::arg("hadamard"),
        nb::arg("out").noconvert());
  m.def("add_squares", &add_squares, nb::arg("isa"), nb::arg("x"), nb::arg("factors"), nb::arg("sums").noconvert());
}

}  // namespace nspeed::bindings
