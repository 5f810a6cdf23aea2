#pragma once

#include <cuda.h>

#include "common/view.h"

namespace fp8blk {

struct TensorMapSpec {
  CUtensorMapDataType type;
  int64_t columns, rows, batches;
  int box_columns, box_rows;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion;
};

// A TMA descriptor of a view with aligned rows. Its coordinates are (column, row, batch).
void encode_tensor_map(CUtensorMap& map, const View& view, const TensorMapSpec& spec);

}  // namespace fp8blk
