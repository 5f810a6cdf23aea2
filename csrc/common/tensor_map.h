#pragma once

#include <cuda.h>

#include <initializer_list>

#include "common/view.h"

namespace fp8blk {

struct TensorMapAxis {
  int64_t size, stride;  // the stride is in bytes
  int box;
};

// A TMA descriptor of up to five axes. The first one is contiguous.
void encode_tensor_map(CUtensorMap& map, void* data, CUtensorMapDataType type,
                       std::initializer_list<TensorMapAxis> axes, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion);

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
