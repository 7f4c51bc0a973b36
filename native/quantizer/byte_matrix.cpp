#include "quantizer/byte_matrix.h"

#include <algorithm>

#include "check.h"
#include "quantizer/scratch.h"

namespace nspeed {
namespace {

constexpr int kTilePanels = kDepth / kLanes;

size_t block_count(int rows, int columns) {
  require(rows > 0 && rows <= kMaxWidth && columns > 0 && columns <= kMaxWidth, "a matrix's shape is out of range");
  return static_cast<size_t>(divide_up(rows, kDepth)) * divide_up(columns, kLanes);
}

}  // namespace

ByteMatrix::ByteMatrix(const Kernels& kernels, int rows, int columns)
    : kernels_(kernels),
      rows_(rows),
      columns_(columns),
      panels_(divide_up(std::min(columns, kMaxWidth), kLanes)),
      blocks_(block_count(rows, columns) * sizeof(ByteBlock)) {}

int ByteMatrix::rows_in(int index) const {
  require(index >= 0 && index < divide_up(rows_, kDepth), "the matrix has no such block of rows");
  return std::min(kDepth, rows_ - index * kDepth);
}

ByteBlocks ByteMatrix::panels(int index) const {
  require(index >= 0 && index < divide_up(columns_, kDepth), "the matrix has no such block of columns");
  return {reinterpret_cast<const ByteBlock*>(blocks_.data()) + index * kTilePanels, panels_,
          std::min(kTilePanels, panels_ - index * kTilePanels)};
}

void ByteMatrix::set(int index, const float* rows, ptrdiff_t stride, const float* factors, const Transform& transform) {
  const int count = rows_in(index);
  ByteBlock* const blocks = reinterpret_cast<ByteBlock*>(blocks_.data()) + static_cast<size_t>(index) * panels_;
  // A slab stays in the L2 cache, and its odd number of vectors keeps a column from falling into few sets.
  constexpr int kStride = kDepth + kLanes;
  Scratch<float> slab(kDepth * kStride);
  for (int first = 0; first < columns_; first += kDepth) {
    const int width = std::min(kDepth, columns_ - first);
    const Transform part = {nullptr, transform.scales ? transform.scales + first : nullptr, transform.hadamard};
    for (int k = 0; k < count; ++k) {
      const float* const from = rows + k * stride + first;
      const float factor = factors ? factors[k] : 1;
      float* const to = slab.data() + k * kStride;
      for (int i = 0; k + 4 < count && i < width; i += kLanes) __builtin_prefetch(from + 4 * stride + i);
      for (int i = 0; i < width; ++i) to[i] = from[i] * factor;
      std::fill(to + width, to + round_up(width, kLanes), 0.f);
      kernels_.transform(part, to, width, to);
    }
    for (int i = 0; i < width; i += kLanes) {
      kernels_.quantizer->round_block(slab.data() + i, kStride, count, blocks[(first + i) / kLanes]);
    }
  }
}

void ByteMatrix::gram_tile(int i, int j, float factor, float* out) const {
  constexpr int kStride = (kDepth + 1) * kLanes;
  const ByteBlocks a = panels(i), b = panels(j);
  Scratch<float> sums(b.panels * kStride);
  std::fill_n(sums.data(), b.panels * kStride, 0.f);
  kernels_.quantizer->multiply(a, b, divide_up(rows_, kDepth), i == j, {sums.data(), kStride});

  const auto write = [&](const float* square, int row, int column) {
    const int width = std::min(kLanes, columns_ - column);
    for (int r = 0; r < std::min(kLanes, columns_ - row); ++r) {
      float* const to = out + static_cast<size_t>(row + r) * columns_ + column;
      for (int c = 0; c < width; ++c) to[c] = square[r * kLanes + c] * factor;
    }
  };
  for (int down = 0; down < a.panels; ++down) {
    for (int across = 0; across < (i == j ? down + 1 : b.panels); ++across) {
      const float* const square = sums.data() + across * kStride + down * kLanes * kLanes;
      float mirrored[kLanes * kLanes];
      kernels_.quantizer->transpose(square, kLanes, mirrored, kLanes);
      write(square, i * kDepth + down * kLanes, j * kDepth + across * kLanes);
      write(mirrored, j * kDepth + across * kLanes, i * kDepth + down * kLanes);
    }
  }
}

}  // namespace nspeed
