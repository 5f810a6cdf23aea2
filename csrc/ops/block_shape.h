// A tensor's sizes as the quantizing kernels take them.
#pragma once

#include "ops/conditions.h"
#include "quantize/quantize.h"

namespace fp8blk::ops {

// A batch of matrices with the tensor's rows, each `columns` long.
inline BlockShape shape_of_matrices(Sizes sizes, int64_t columns) {
  return {leading_count(sizes, 2), sizes.size() > 1 ? sizes[sizes.size() - 2] : 1, columns, 1, 1};
}

inline BlockShape shape_of_blocks(Sizes sizes, BlockSize block) {
  BlockShape shape = shape_of_matrices(sizes, dimension(sizes.back(), "K"));
  shape.block_rows = least(block.rows.width(shape.rows), shape.rows);
  shape.block_columns = block.columns.width(shape.columns);
  return shape;
}

}  // namespace fp8blk::ops
