// Adds the partial sums of a product that was split over its tokens, always in the same order.
#pragma once

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "sm90/weight_gradient/weight_gradient.h"

namespace fp8blk::sm90::weight_gradient {

constexpr int kSummedColumns = 4;  // by one thread

static __global__ void sum_splits(const __grid_constant__ Params params) {
  const unsigned in_row = ceil_div(params.columns, kSummedColumns);
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x, line = index / in_row;
  const int expert = line / params.rows, row = line % params.rows, column = index % in_row * kSummedColumns;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (expert >= params.experts) return;

  float sums[kSummedColumns] = {};
#pragma unroll 4
  for (int split = 0; split < params.splits; ++split) {
    const float4 part = *reinterpret_cast<const float4*>(
        params.partial_sums.at(split * params.experts + expert, row, column));
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  char* out = params.out.at(expert, row, column);
  const Element element = params.out.element;
  if (column + kSummedColumns > params.columns) {
#pragma unroll
    for (int i = 0; i < kSummedColumns; ++i, out += params.out.column_stride) {
      if (column + i < params.columns)
        store_float(out, element, params.adds ? load_float(out, element) + sums[i] : sums[i]);
    }
  } else if (element == Element::kFloat32) {
    float4& total = *reinterpret_cast<float4*>(out);
    const float4 before = params.adds ? total : float4{};
    total = {before.x + sums[0], before.y + sums[1], before.z + sums[2], before.w + sums[3]};
  } else {
    *reinterpret_cast<uint2*>(out) = {pack_pair(sums[0], sums[1], element),
                                      pack_pair(sums[2], sums[3], element)};
  }
}

inline void launch_sum_splits(const Params& params, cudaStream_t stream) {
  launch(sum_splits,
         shape_for_elements(int64_t{params.experts} * params.rows * ceil_div(params.columns, kSummedColumns)),
         stream, params);
}

}  // namespace fp8blk::sm90::weight_gradient
