// A counting sort in one cluster. Each CTA counts a share of the slots, and reads the others' counts.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "common/context.h"
#include "common/elements.cuh"
#include "common/launch.cuh"
#include "moe/expert_ids.cuh"

namespace fp8blk {
namespace {

constexpr int kBatch = 4;  // ids that a thread loads before it uses one
constexpr int kMaxCtas = 8;

// Calls `f(slot, expert)` for this thread's slots; `expert` is -1 for an id that names none.
template <int kThreads, class F>
__device__ __forceinline__ void for_each_slot(const Slots& slots, F f) {
  const unsigned count = slots.tokens * slots.top_k, step = gridDim.x * kThreads;
  for (unsigned first = blockIdx.x * kThreads + threadIdx.x; first < count; first += kBatch * step) {
    const char* addresses[kBatch];
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) addresses[i] = id_address(slots, min(first + i * step, count - 1));
    load_experts(slots, addresses, experts);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < count) f(first + i * step, experts[i]);
    }
  }
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1)
    sort_slots(const __grid_constant__ Slots slots, const Runs runs) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  extern __shared__ int counters[];  // each expert's slots in this CTA, and later their next free row
  const auto cluster = cooperative_groups::this_cluster();
  const auto meet = [&] { gridDim.x > 1 ? cluster.sync() : __syncthreads(); };
  for (int expert = threadIdx.x; expert < slots.experts; expert += kThreads) counters[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  for_each_slot<kThreads>(slots, [&](unsigned, int expert) {
    if (expert >= 0) atomicAdd(&counters[expert], 1);
  });
  meet();

  int64_t before = 0;  // runs in the high half, and rows in the low one
  for (int first = 0; first < slots.experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    int count = 0, in_earlier_ctas = 0;
#pragma unroll
    for (unsigned cta = 0; cta < kMaxCtas; ++cta) {
      const int share =
          expert < slots.experts && cta < gridDim.x ? *cluster.map_shared_rank(counters + expert, cta) : 0;
      count += share, in_earlier_ctas += cta < blockIdx.x ? share : 0;
    }
    int64_t own, total;
    Scan(scan_storage).ExclusiveSum(int64_t{count > 0} << 32 | round_up(count, runs.alignment), own, total);
    meet();
    const int begin = int(before + own);
    if (count > 0) counters[expert] = begin + in_earlier_ctas;
    if (count > 0 && blockIdx.x == 0) {
      int* run = runs.list + 1 + 3 * ((before + own) >> 32);
      run[0] = begin, run[1] = begin + count, run[2] = expert;
    }
    before += total;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) runs.list[0] = before >> 32, *runs.used_rows = int(before);
  __syncthreads();

  for_each_slot<kThreads>(slots, [&](unsigned slot, int expert) {
    const int row = expert >= 0 ? atomicAdd(&counters[expert], 1) : -1;
    slots.rows[slot] = row;
    if (runs.row_experts != nullptr && row >= 0) runs.row_experts[row] = expert;
    if (runs.row_weights != nullptr && row >= 0) {
      runs.row_weights[row] =
          load_float(slots.weights.at(0, slot / slots.top_k, slot % slots.top_k), slots.weights.element);
    }
  });
}

}  // namespace

void launch_sort_slots(const Slots& slots, const Runs& runs, cudaStream_t stream) {
  const int count = slots.tokens * slots.top_k, shared_bytes = slots.experts * sizeof(int);
  // A small CTA starts beside the kernel before it.
  if (count <= 256 * kBatch)
    return launch(sort_slots<256>, {dim3(1), 256, shared_bytes}, stream, slots, runs);
  int ctas = least<int>(ceil_div(count, 1024 * kBatch), kMaxCtas);
  while (ctas > 1 && capacity_of(stream).clusters[ctas] == 0) --ctas;
  launch(sort_slots<1024>, {dim3(ctas), 1024, shared_bytes, ctas}, stream, slots, runs);
}

}  // namespace fp8blk
