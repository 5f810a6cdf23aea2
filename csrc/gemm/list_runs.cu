#include <cooperative_groups.h>

#include "common/launch.cuh"
#include "gemm/list_runs.h"

namespace fp8blk {
namespace {

constexpr int kCtaWarps = 16, kThreads = 32 * kCtaWarps;
constexpr int kCtas = 8, kWarps = kCtas * kCtaWarps;  // of the one cluster that reads ids
constexpr int kSteps = 16;                            // rows that a lane loads before it uses one

struct Run {
  int begin, end, weight;
};

__device__ __forceinline__ int entry(const View& entries, int index) {
  return *reinterpret_cast<const int*>(entries.at(0, 0, index));
}

// A run begins or ends wherever the expert changes. Its place in the list is the count of beginnings before.
__global__ void __launch_bounds__(kThreads)
    list_runs_of_ids(const GemmShape shape, const View ids, int* count) {
  __shared__ int begun_in_warp[2][kWarps];  // every CTA has all the counts; passes take turns with the halves
  const auto cluster = cooperative_groups::this_cluster();
  const int warp = threadIdx.x / 32 * kCtas + blockIdx.x, lane = threadIdx.x % 32;
  Run* runs = reinterpret_cast<Run*>(count + 1);
  // -1 for padding, and outside the matrix.
  const auto expert_of = [&](int row) {
    const int id = entry(ids, clamped(row, 0, shape.m - 1));
    return (unsigned(row) < unsigned(shape.m)) & (unsigned(id) < unsigned(shape.batches)) ? id : -1;
  };
  let_next_kernel_start();
  cluster.sync();  // a CTA's shared memory exists once it has started
  wait_for_previous_kernel();

  int listed = 0;
  for (int first = 0, half = 0; first <= shape.m; first += kWarps * 32 * kSteps, half ^= 1) {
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
    if (lane < kCtas) *cluster.map_shared_rank(&begun_in_warp[half][warp], lane) = begun;
    cluster.sync();

    int before = listed;
    for (int other = lane; other < kWarps; other += 32) {
      before += __reduce_add_sync(~0u, other < warp ? begun_in_warp[half][other] : 0);
      listed += __reduce_add_sync(~0u, begun_in_warp[half][other]);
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

  const int64_t bytes = int64_t{shape.n} * bytes_of(out.element);
  const auto fill = [&](auto zero) {
    for (int row = end + threadIdx.x / 32; row < aligned(end); row += kCtaWarps) {
      for (int64_t i = threadIdx.x % 32; i < bytes / int{sizeof(zero)}; i += 32)
        reinterpret_cast<decltype(zero)*>(out.row(0, row))[i] = zero;
    }
  };
  bytes % 16 == 0 ? fill(uint4{}) : fill(uint16_t{});
}

}  // namespace

void launch_list_runs_of_ids(const GemmShape& shape, const View& ids, int* runs, cudaStream_t stream) {
  launch(list_runs_of_ids, {.grid = dim3(kCtas), .threads = kThreads, .cluster = kCtas}, stream, shape, ids,
         runs);
}

void launch_list_runs_of_ends(const GemmShape& shape, const View& ends, int alignment, int* runs,
                              const View& out, cudaStream_t stream) {
  launch(list_runs_of_ends, {dim3(shape.batches), kThreads}, stream, shape, ends, alignment, runs, out);
}

}  // namespace fp8blk
