// Adds the partial sums of the tiles that were split over their tokens, always in the same order.
#pragma once

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "sm90/weight_gradient/shared_memory.cuh"

namespace fp8blk::sm90::weight_gradient {

// A thread takes four columns, and the grid has a row of CTAs for each last tile.
constexpr int kSummedColumns = 4, kSumThreads = 256, kThreadsInRow = kColumns / kSummedColumns;

static __global__ void sum_splits(const __grid_constant__ Arguments args) {
  const auto& [params, schedule] = args;
  const int last_tile = blockIdx.y / schedule.cluster, rank = blockIdx.y % schedule.cluster;
  const int thread = blockIdx.x * kSumThreads + threadIdx.x;
  const int down = thread / kThreadsInRow, across = thread % kThreadsInRow * kSummedColumns;
  const Place place = schedule.place_of(schedule.whole_tiles + last_tile, rank);
  const int row = place.row + down, column = place.column + across;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= params.rows || column >= params.columns) return;

  float sums[kSummedColumns] = {};
#pragma unroll 4
  for (int split = 0; split < schedule.splits; ++split) {
    const char* address = params.partial_sums.at(schedule.partial_tile(split, last_tile, rank), down, across);
    const float4 part = *reinterpret_cast<const float4*>(address);
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  char* out = params.out.at(place.matrix, row, column);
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

inline void launch_sum_splits(const Arguments& args, cudaStream_t stream) {
  const dim3 grid(kRows * kThreadsInRow / kSumThreads, args.schedule.last_tiles * args.schedule.cluster);
  launch(sum_splits, {grid, kSumThreads}, stream, args);
}

}  // namespace fp8blk::sm90::weight_gradient
