// The sm90 kernel for both products of MXFP4 experts with many rows. The weights are wgmma's 64-row side, so
// a tile can have any multiple of 16 tokens, and an expert's rows leave no tile nearly empty. Persistent CTAs
// work in pairs, which have the same tokens, and share the loads of those that need no gathering.
//
//   warp            does                                                  file
//   loading         loads the weights, exponents, tokens and scales       feed.cuh
//   gathering (2)   gather the first product's tokens, if kGathers        gather.cuh
//                   one of the pair's four also claims the items          schedule.cuh
//   math (8)        upconvert, multiply and promote                       mainloop.cuh
//                   stage the results, and activate the first product's   epilogue.cuh, activate.cuh
//   storing         stores the second product's, and counts the first's   epilogue.cuh
//
//   buffer              is ready at                                    is free at
//   item                item_full: the scheduling warp                 the first CTA's item_free: all warps
//   stage of a K block  stage_full: both CTAs' TMA, and the            stage_free: both CTAs' math warps
//                       gathering warps
//   stage for results   stage_full: the loading warp; then             stage_free: both CTAs' storing warps
//                       staged: the math warps
//   amaxes              amaxes_full: the other CTA's same math warp    (see activate.cuh)
//   activations         RowTile::activated, in global memory
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sm90/mxfp4_gemm/prefill_moe/activate.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/epilogue.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/feed.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/gather.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/schedule.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

template <bool kGathers>
__device__ __forceinline__ void set_up_barriers(const Arguments& args, int warp) {
  if (warp == 0) init_all(shared().item_full, 1), init_all(shared().item_free, 2 * kWarps);
  if (warp == 1) init_all(shared().stage_full, kStageArrivals<kGathers>);
  if (warp == 2) init_all(shared().stage_free, 2 * kMathWarps);
  if (warp == 3) init_all(shared().staged, kMathWarps);
  if (warp == 4 || warp == 5) init_all(shared().amaxes_full[warp % 2], 8);  // one for each quad
  if (warp == 6) prefetch_descriptor(&args.up.weight_map), prefetch_descriptor(&args.down.weight_map);
  cutlass::arch::fence_barrier_init();
}

template <bool kGathers>
__device__ __forceinline__ void compute_tiles(const Arguments& args, int warp) {
  constexpr int kTokens = most_tile_rows(kGathers);
  Mainloop<kGathers> mainloop(args, warp);
  uint32_t exchanges = 0, finished = 0;
  // Were this a call, ptxas would await each wgmma.
  for_each_tile(args, [&](const Item& item, const Phase& phase, int tile) __attribute__((always_inline)) {
    const int width = round_up(uniform<int>(item.rows), kRowMultiple);
    const bool is_up = phase.tiling.inner > 0;
    TileSums sums;
    const float2 scales = mainloop.run(sums, phase.blocks, width, is_up);
    const bool has_bias = is_up && args.bias.data != nullptr;
    const float bias = has_bias ? load_bias(args, item, tile) : 0;
    const ResultStages stages = mainloop.take_stages_for_results();
    Stage& own = *(warp < 4 ? stages.first : stages.second);
    (args.element == Element::kBFloat16 ? stage_slab<kTokens, Element::kBFloat16>(own, sums, scales, width)
                                        : stage_slab<kTokens, Element::kFloat16>(own, sums, scales, width));
    if (has_bias && warp % 4 < 2) own.bias[threadIdx.x % kSlabRows] = bias;
    if (is_up) {
      asm volatile("bar.sync %0, %1;" ::"n"(kMathBarrier), "n"(32 * kMathWarps) : "memory");
      store_activations<kTokens>(args, item, tile, warp, stages, exchanges);
    } else {
      cutlass::arch::fence_view_async_shared();
    }
    warp_arrive(shared().staged[finished++ % kStagedSlots]);
  });
}

template <bool kGathers>
__device__ __forceinline__ void gather_and_schedule(const Arguments& args, bool schedules) {
  unsigned items = 0;
  if (schedules) hand_out_item(args, items++);
  Cursor cursor;
  for_each_item(args, [&](const Item& item, const Phase& phase, int first, int end) {
#pragma unroll 1
    for (int pair = first; kGathers && pair < end; ++pair, skip_stages(args, cursor, phase.blocks + 2)) {
      if (phase.tiling.inner > 0) gather_tile(args, item, cursor);
    }
    if (schedules) hand_out_item(args, items++);
  });
}

template <bool kGathers>
__global__ void __launch_bounds__(32 * kWarps, 1) mxfp4_experts(const __grid_constant__ Arguments args) {
  constexpr int kRegistersAtLaunch = 168,
                kFeedRegisters = 3 * kRegistersAtLaunch - 2 * kMathRegisters<kGathers>;
  const int warp = uniform(threadIdx.x / 32);
  if (warp < kMathWarps && cute::elect_one_sync()) set_up_barriers<kGathers>(args, warp);
  __syncwarp();
  cute::cluster_sync();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp < kMathWarps) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters<kGathers>>();
    compute_tiles<kGathers>(args, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kFeedRegisters>();
    if (warp % 4 == 0) {
      load_tiles<kGathers>(args);
    } else if (warp % 4 == 1) {
      finish_tiles(args);
    } else {
      gather_and_schedule<kGathers>(args, warp % 4 == 2 && pair_rank() == 0);
    }
  }
  __syncwarp();
  cute::cluster_sync();  // the other CTA may still arrive on this one's barriers
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
