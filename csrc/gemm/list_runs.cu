// The first CTA lists the runs, and the others zero padding rows, a row for each warp at a time.
#include "common/launch.cuh"
#include "gemm/list_runs.h"

namespace fp8blk {
namespace {

constexpr int kWarps = 32, kThreads = 32 * kWarps;
constexpr int kSteps = 16;  // rows that a lane loads before it uses one
constexpr int kMostZeroingCtas = 128;

struct Run {
  int begin, end, weight;
};

__device__ __forceinline__ int entry(const PaddedLayout& layout, int index) {
  return *reinterpret_cast<const int*>(layout.entries.at(0, 0, index));
}

// -1 for padding, and outside the matrix.
__device__ __forceinline__ int expert_of(const PaddedLayout& layout, int row) {
  const int id = row >= 0 && row < layout.m ? entry(layout, row) : -1;
  return id >= 0 && id < layout.experts ? id : -1;
}

// A run begins or ends wherever the expert changes. Its place in the list is the count of beginnings before.
__device__ void list_from_row_ids(const PaddedLayout& layout, int* count, Run* runs) {
  __shared__ int begun_in_warp[kWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int listed = 0;
  for (int first = 0; first <= layout.m; first += kThreads * kSteps) {
    const int top = first + warp * 32 * kSteps;
    const bool has_rows = top <= layout.m;  // row m ends the last run
    int experts[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) experts[i] = expert_of(layout, top + 32 * i + lane);
    const int above_top = expert_of(layout, top - 1);
    // Lane 31 offers its row of the step before, which is the one above lane 0's.
    const auto expert_above = [&](int i) {
      const int last_of_step = i > 0 ? experts[i - 1] : above_top;
      return __shfl_sync(~0u, lane == 31 ? last_of_step : experts[i], lane + 31);
    };
    const auto beginnings = [&](int i, int above) {
      return __ballot_sync(~0u, experts[i] >= 0 && experts[i] != above);
    };

    int begun = 0;
#pragma unroll
    for (int i = 0; i < kSteps && has_rows; ++i) begun += __popc(beginnings(i, expert_above(i)));
    if (lane == 0) begun_in_warp[warp] = begun;
    __syncthreads();
    int before = listed + __reduce_add_sync(~0u, lane < warp ? begun_in_warp[lane] : 0);
    listed += __reduce_add_sync(~0u, begun_in_warp[lane]);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kSteps && has_rows; ++i) {
      const int above = expert_above(i), row = top + 32 * i + lane;
      const unsigned lanes = beginnings(i, above);
      const int place = before + __popc(lanes & ((1u << lane) - 1));
      if (above >= 0 && above != experts[i]) runs[place - 1].end = row;
      if (lanes >> lane & 1) runs[place].begin = row, runs[place].weight = experts[i];
      before += __popc(lanes);
    }
  }
  if (threadIdx.x == 0) *count = listed;
}

__device__ __forceinline__ int end_of(const PaddedLayout& layout, int expert) {
  return expert < 0 ? 0 : clamped(entry(layout, expert), 0, layout.m);
}

__device__ __forceinline__ int padded_end_of(const PaddedLayout& layout, int expert) {
  return least<int64_t>(round_up(int64_t{end_of(layout, expert)}, layout.alignment), layout.m);
}

__device__ __forceinline__ void zero_row(const PaddedLayout& layout, const View& out, int row) {
  const int64_t bytes = int64_t{layout.n} * bytes_of(out.element);
  const auto fill = [&](auto zero) {
    for (int64_t i = threadIdx.x % 32; i < bytes / int{sizeof(zero)}; i += 32)
      reinterpret_cast<decltype(zero)*>(out.row(0, row))[i] = zero;
  };
  bytes % 16 == 0 ? fill(uint4{}) : fill(uint16_t{});
}

__global__ void __launch_bounds__(kThreads)
    list_runs(const __grid_constant__ PaddedLayout layout, int* count, const __grid_constant__ View out) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  Run* runs = reinterpret_cast<Run*>(count + 1);
  const int zeroer = blockIdx.x - 1, zeroers = gridDim.x - 1, warp = threadIdx.x / 32,
            lane = threadIdx.x % 32;
  if (layout.alignment == 0) {
    if (zeroer < 0) return list_from_row_ids(layout, count, runs);
    // A warp's 32 rows lie far apart, so that long stretches of padding are shared out evenly.
    const int warps = zeroers * kWarps;
    for (int first = zeroer * kWarps + warp; first < layout.m; first += 32 * warps) {
      const int row = first + lane * warps;
      unsigned padding = __ballot_sync(~0u, row < layout.m && expert_of(layout, row) < 0);
      for (; padding != 0; padding &= padding - 1)
        zero_row(layout, out, first + (__ffs(padding) - 1) * warps);
    }
  } else if (zeroer < 0) {
    for (int expert = threadIdx.x; expert < layout.experts; expert += kThreads)
      runs[expert] = {padded_end_of(layout, expert - 1), end_of(layout, expert), expert};
    if (threadIdx.x == 0) *count = layout.experts;
  } else {
    for (int expert = zeroer; expert < layout.experts; expert += zeroers) {
      const int end = padded_end_of(layout, expert);
      for (int row = end_of(layout, expert) + warp; row < end; row += kWarps) zero_row(layout, out, row);
    }
  }
}

}  // namespace

void launch_list_runs(const PaddedLayout& layout, int* runs, const View& out, cudaStream_t stream) {
  const int work = layout.alignment == 0 ? ceil_div(layout.m, kWarps) : layout.experts;
  const int zeroers = out.data != nullptr ? least(work, kMostZeroingCtas) : 0;
  launch(list_runs, {dim3(1 + zeroers), kThreads}, stream, layout, runs, out);
}

}  // namespace fp8blk
