// A float matrix that is rounded to int8 for products over its rows, and the Gram matrix of its columns.
#pragma once

#include "quantizer/api.h"
#include "system.h"

namespace nspeed {

// Threads may call `set` and `gram_tile` for different parts at once.
class ByteMatrix {
 public:
  ByteMatrix(const Kernels& kernels, int rows, int columns);

  // Rounds block `index` of kDepth rows, each times its factor (if any) and through the transform.
  void set(int index, const float* rows, ptrdiff_t stride, const float* factors, const Transform& transform);
  // Writes tile (i, j) of kDepth x kDepth entries of factor * X^T X, and its mirror image. `out` has the whole matrix.
  void gram_tile(int i, int j, float factor, float* out) const;

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int rows_in(int index) const;
  const Kernels& kernels() const { return kernels_; }
  // The panels of up to kDepth columns, from column kDepth * `index` on.
  ByteBlocks panels(int index) const;

 private:
  const Kernels& kernels_;
  const int rows_, columns_, panels_;
  Memory blocks_;
};

}  // namespace nspeed
