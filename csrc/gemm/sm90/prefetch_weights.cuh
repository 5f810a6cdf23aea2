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
  constexpr int kRun = 4;    // neighbouring lines of a row that are asked for together
  constexpr int kDepth = 4;  // lines in flight for each lane: over all SMs, about what keeps DRAM busy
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

#pragma unroll 1
    for (int first_block = role.blocks.begin; first_block < end; first_block += kRun) {
      const int block = first_block + lane % kRun;
      const char* address = params.w.row(tile.batch, tile.column + lane / kRun) + block * kBlockK;
#pragma unroll 1
      for (int top = 0; top < rows; top += kDepth * kRowsAtOnce) {
        if (__any_sync(~0u, control.inputs_ready.test_wait(0))) return;
        uint32_t bytes[kDepth] = {};
#pragma unroll
        for (int i = 0; i < kDepth; ++i, address += kRowsAtOnce * params.w.row_stride) {
          if (top + i * kRowsAtOnce + lane / kRun < rows && block < end) bytes[i] = touch_line(address);
        }
        const uint32_t all = __reduce_or_sync(~0u, bytes[0] | bytes[1] | bytes[2] | bytes[3]);
        if (lane == 0) control.sinks[kSetUpWarps] = all;
      }
    }
  }
}

}  // namespace fp8blk::sm90
