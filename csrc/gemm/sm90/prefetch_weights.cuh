// While the previous kernel runs, the scheduler warp pulls this CTA's first weights into L2. Using them would
// be a race, as that kernel may still write them; moving them is not.
#pragma once

#include "gemm/sm90/shared_memory.cuh"

namespace fp8blk::sm90 {

// A real load, which its thread can wait for. Prefetch instructions cannot be paced: they fill the memory
// system's queues, and the running kernel's L2 hits then wait behind them.
__device__ __forceinline__ uint32_t touch_line(const char* address) {
  uint32_t byte;
  asm volatile("ld.relaxed.gpu.global.L2::128B.u8 %0, [%1];" : "=r"(byte) : "l"(address) : "memory");
  return byte;
}

// Goes through the tiles in the first `slots` slots, which the calling warp has filled.
template <class T>
__device__ __forceinline__ void prefetch_weights(const Arguments& args, const ClusterRole& role, int slots) {
  constexpr int kRun = 4;  // neighbouring lines of a row that are asked for together
  constexpr int kRowsAtOnce = 32 / kRun;
  Control& control = control_block();
  const GemmParams& params = args.params;
  const int blocks = role.blocks.end - role.blocks.begin, lane = lane_index();

#pragma unroll 1
  for (int slot = 0, budget = args.plan.prefetch_blocks; slot < slots && budget > 0;
       ++slot, budget -= blocks) {
    const Tile tile = control.tiles[slot];
    // Of the CTAs that will read these weights, the top one fetches them.
    if ((tile.row > 0 && params.shape.routing == Routing::kDense) || tile.column >= params.shape.n) continue;
    const int rows = min(T::kWeights, params.shape.n - tile.column),
              end = role.blocks.begin + min(blocks, budget);

    const int group = args.groups.of_part((role.blocks.begin + lane * blocks / 32) * T::kParts);
    const int scale_row = args.block_n.divide(tile.column + lane % 2 * (rows - 1));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(params.w_scales.row(tile.batch, scale_row) +
                                                  params.w_scales.scale_offset(group)));

    // An item is a run in one row. Rows count to a power of two, which spares a division.
    const int shift = 31 - __clz(2 * min(rows, args.plan.prefetch_rows) - 1);
    const int items = ceil_div(end - role.blocks.begin, kRun) << shift;
    const char* origin = params.w.row(tile.batch, tile.column);
#pragma unroll 1
    for (int first = 0; first < items; first += args.plan.prefetch_depth * kRowsAtOnce) {
      if (__any_sync(~0u, control.inputs_ready.test_wait(0))) return;
      uint32_t bytes[kMaxPrefetchDepth] = {};
#pragma unroll
      for (int i = 0; i < kMaxPrefetchDepth; ++i) {
        const int item = first + i * kRowsAtOnce + lane / kRun, row = item & ((1 << shift) - 1);
        const int block = role.blocks.begin + (item >> shift) * kRun + lane % kRun;
        if (i < args.plan.prefetch_depth && row < rows && block < end)
          bytes[i] = touch_line(origin + row * params.w.row_stride + block * kBlockK);
      }
      uint32_t all = 0;
#pragma unroll
      for (uint32_t byte : bytes) all |= byte;
      all = __reduce_or_sync(~0u, all);
      if (lane == 0) control.sinks[kSetUpWarps] = all;
    }
  }
}

}  // namespace fp8blk::sm90
