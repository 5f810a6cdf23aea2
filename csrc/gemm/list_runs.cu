#include <cooperative_groups.h>

#include "common/launch.cuh"
#include "gemm/list_runs.h"

namespace fp8blk {
namespace {

constexpr int kCtaWarps = 16, kThreads = 32 * kCtaWarps;
constexpr int kMostWarps = kMaxCluster * kCtaWarps;  // of the one cluster that lists runs
constexpr int kSteps = 16;                           // rows that a lane loads before it uses one

struct Run {
  int begin, end, weight;
};

__device__ __forceinline__ int entry(const View& entries, int index) {
  return *reinterpret_cast<const int*>(entries.at(0, 0, index));
}

// By a warp.
__device__ __forceinline__ void zero_row(const View& out, int row, int columns) {
  const int64_t bytes = int64_t{columns} * bytes_of(out.element);
  const auto fill = [&](auto zero) {
    for (int64_t i = threadIdx.x % 32; i < bytes / int{sizeof(zero)}; i += 32)
      reinterpret_cast<decltype(zero)*>(out.row(0, row))[i] = zero;
  };
  bytes % 16 == 0 ? fill(uint4{}) : fill(uint16_t{});
}

// Padding comes in stretches, so neighbouring rows go to different CTAs. A lane looks at one row's id.
__device__ __forceinline__ void zero_padding(const GemmShape& shape, const View& ids, const View& out,
                                             int cta, int ctas) {
  const int64_t warps = ctas * kCtaWarps;
  for (int64_t first = threadIdx.x / 32 * ctas + cta; first < shape.m; first += 32 * warps) {
    const int64_t row = first + threadIdx.x % 32 * warps;
    const bool is_padding = row < shape.m && unsigned(entry(ids, row)) >= unsigned(shape.batches);
    for (unsigned lanes = __ballot_sync(~0u, is_padding); lanes != 0; lanes &= lanes - 1)
      zero_row(out, first + (__ffs(lanes) - 1) * warps, shape.n);
  }
}

// The first cluster lists the runs, while the others zero the padding.
// A run begins or ends wherever the expert changes. Its place in the list is the count of beginnings before.
__global__ void __launch_bounds__(kThreads)
    list_runs_of_ids(const GemmShape shape, const View ids, int* count, const View out) {
  __shared__ int
      begun_in_warp[2][kMostWarps];  // every CTA has all the counts; passes take turns with the halves
  const auto cluster = cooperative_groups::this_cluster();
  const int ctas = cluster.num_blocks(), warps = ctas * kCtaWarps;
  let_next_kernel_start();
  if (blockIdx.x >= ctas) {
    wait_for_previous_kernel();
    return zero_padding(shape, ids, out, blockIdx.x - ctas, gridDim.x - ctas);
  }
  const int warp = threadIdx.x / 32 * ctas + blockIdx.x, lane = threadIdx.x % 32;
  Run* runs = reinterpret_cast<Run*>(count + 1);
  // -1 for padding, and outside the matrix.
  const auto expert_of = [&](int row) {
    const int id = entry(ids, clamped(row, 0, shape.m - 1));
    return (unsigned(row) < unsigned(shape.m)) & (unsigned(id) < unsigned(shape.batches)) ? id : -1;
  };
  cluster.sync();  // a CTA's shared memory exists once it has started
  wait_for_previous_kernel();

  int listed = 0;
  for (int first = 0, half = 0; first <= shape.m; first += warps * 32 * kSteps, half ^= 1) {
    const int top = first + warp * 32 * kSteps;
    const bool has_rows = top <= shape.m;  // row m ends the last run
    int experts[kSteps] = {}, above[kSteps] = {}, begun = 0;
    const auto beginnings = [&](int i) {
      return __ballot_sync(~0u, experts[i] >= 0 && experts[i] != above[i]);
    };
    if (has_rows) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i)
        experts[i] = expert_of(top + 32 * i + lane), above[i] = expert_of(top + 32 * i + lane - 1);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) begun += __popc(beginnings(i));
    }
    if (lane < ctas) *cluster.map_shared_rank(&begun_in_warp[half][warp], lane) = begun;
    cluster.sync();

    int before = listed;
    for (int other = lane; other - lane < warps; other += 32) {
      const int theirs = other < warps ? begun_in_warp[half][other] : 0;
      before += __reduce_add_sync(~0u, other < warp ? theirs : 0);
      listed += __reduce_add_sync(~0u, theirs);
    }
    if (!has_rows) continue;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const unsigned lanes = beginnings(i);
      const int row = top + 32 * i + lane, place = before + __popc(lanes & ((1u << lane) - 1));
      if (above[i] >= 0 && above[i] != experts[i]) runs[place - 1].end = row;
      if (lanes >> lane & 1) runs[place].begin = row, runs[place].weight = experts[i];
      before += __popc(lanes);
    }
  }
  if (warp == 0 && lane == 0) *count = listed;
}

// A CTA for each expert, and a warp for each row of its padding.
__global__ void __launch_bounds__(kThreads)
    list_runs_of_ends(const GemmShape shape, const View ends, int alignment, int* count, const View out) {
  const auto end_of = [&](int expert) { return expert < 0 ? 0 : clamped(entry(ends, expert), 0, shape.m); };
  const auto aligned = [&](int row) { return least(round_up(row, alignment), shape.m); };
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int expert = blockIdx.x, end = end_of(expert);
  if (threadIdx.x == 0) {
    reinterpret_cast<Run*>(count + 1)[expert] = {aligned(end_of(expert - 1)), end, expert};
    if (expert == 0) *count = shape.batches;
  }
  if (out.data == nullptr) return;
  for (int row = end + threadIdx.x / 32; row < aligned(end); row += kCtaWarps) zero_row(out, row, shape.n);
}

}  // namespace

void launch_list_runs_of_ids(const GemmShape& shape, const View& ids, int* runs, const View& out,
                             cudaStream_t stream) {
  const Capacity& capacity = capacity_of(stream);
  int cluster = kMaxCluster;
  while (capacity.clusters[cluster] == 0) cluster /= 2;
  const int zeroing_clusters =
      clamped(capacity.clusters[cluster] - 1, 1, ceil_div(shape.m, cluster * kCtaWarps));
  launch(list_runs_of_ids,
         {.grid = dim3((1 + zeroing_clusters) * cluster), .threads = kThreads, .cluster = cluster}, stream,
         shape, ids, runs, out);
}

void launch_list_runs_of_ends(const GemmShape& shape, const View& ends, int alignment, int* runs,
                              const View& out, cudaStream_t stream) {
  launch(list_runs_of_ends, {dim3(shape.batches), kThreads}, stream, shape, ends, alignment, runs, out);
}

}  // namespace fp8blk
