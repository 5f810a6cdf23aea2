// A counting sort in one CTA.
#include <cub/block/block_scan.cuh>

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "moe/moe.h"

namespace fp8blk {
namespace {

constexpr int kBatch = 8;  // ids that a thread loads before it uses one

// Calls `f(slot, expert)` for this thread's slots; `expert` is -1 for an id that names none.
template <class Id, int kThreads, class F>
__device__ __forceinline__ void for_each_slot(const Slots& slots, F f) {
  const unsigned count = slots.tokens * slots.top_k, top_k = slots.top_k;
  const bool dense = slots.ids.column_stride == sizeof(Id) && slots.ids.row_stride == top_k * sizeof(Id);
  for (unsigned first = threadIdx.x; first < count; first += kBatch * kThreads) {
    Id ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned slot = first + i * kThreads;
      if (slot >= count) break;
      ids[i] = dense ? reinterpret_cast<const Id*>(slots.ids.data)[slot]
                     : *reinterpret_cast<const Id*>(slots.ids.at(0, slot / top_k, slot % top_k));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned slot = first + i * kThreads;
      if (slot >= count) break;
      f(slot, ids[i] >= 0 && ids[i] < slots.experts ? int(ids[i]) : -1);
    }
  }
}

template <class Id, int kThreads>
__global__ void __launch_bounds__(kThreads, 1)
    sort_slots(const __grid_constant__ Slots slots, const Runs runs) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  extern __shared__ int counters[];  // each expert's slots, and later its next free row
  let_next_kernel_start();
  for (int expert = threadIdx.x; expert < slots.experts; expert += kThreads) counters[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  for_each_slot<Id, kThreads>(slots, [&](unsigned, int expert) {
    if (expert >= 0) atomicAdd(&counters[expert], 1);
  });
  __syncthreads();

  int64_t before = 0;  // runs in the high half, and rows in the low one
  for (int first = 0; first < slots.experts; first += kThreads) {
    const int expert = first + threadIdx.x, count = expert < slots.experts ? counters[expert] : 0;
    int64_t own, total;
    Scan(scan_storage).ExclusiveSum(int64_t{count > 0} << 32 | round_up(count, runs.alignment), own, total);
    if (count > 0) {
      int* run = runs.list + 1 + 3 * ((before + own) >> 32);
      const int begin = counters[expert] = int(before + own);
      run[0] = begin, run[1] = begin + count, run[2] = expert;
    }
    before += total;
    __syncthreads();
  }
  if (threadIdx.x == 0) runs.list[0] = before >> 32, *runs.used_rows = int(before);

  for_each_slot<Id, kThreads>(slots, [&](unsigned slot, int expert) {
    const int row = expert >= 0 ? atomicAdd(&counters[expert], 1) : -1;
    slots.rows[slot] = row;
    if (runs.row_weights != nullptr && row >= 0) {
      runs.row_weights[row] =
          load_float(slots.weights.at(0, slot / slots.top_k, slot % slots.top_k), slots.weights.element);
    }
  });
}

}  // namespace

void launch_sort_slots(const Slots& slots, const Runs& runs, cudaStream_t stream) {
  const auto with_threads = [&]<int kThreads>(std::integral_constant<int, kThreads>) {
    launch(
        slots.ids.element == Element::kInt32 ? sort_slots<int32_t, kThreads> : sort_slots<int64_t, kThreads>,
        {dim3(1), kThreads, slots.experts * int{sizeof(int)}}, stream, slots, runs);
  };
  // A small CTA starts beside the kernel before it.
  if (slots.tokens * slots.top_k <= 256 * kBatch) return with_threads(std::integral_constant<int, 256>{});
  with_threads(std::integral_constant<int, 1024>{});
}

}  // namespace fp8blk
