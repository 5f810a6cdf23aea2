// MXFP8 on sm90. Hopper's FP8 tensor cores know no scales, and promoting after every 32 values of K leaves
// them idle. But a code times a power of two is a bf16, so this kernel upconverts both operands and
// multiplies those. One operand is upconverted in registers, and the other in a pass of its own (passes.cu)
// or in shared memory: see Form. The kernel is persistent, and serves dense and batched products.
//
//   warp            does                                                        file
//   TMA             loads weights and tokens into the ring of stages            feed.cuh
//   scale (3)       loads weight scales into the ring of chunks                 feed.cuh
//   stream (2)      in some plans, in place of two of those: upconvert the tokens   stream.cuh
//   quantizer (4)   in some variants: quantize and upconvert a stage's tokens       feed.cuh
//   math            upconvert their rows and multiply, then store the result        mainloop.cuh,
//   epilogue.cuh
//                   (with upconverted weights they quantize their rows)                quantizing_loop.cuh
//
//   buffer        is ready at                               is free at
//   stage         stage_full: TMA's bytes, or the           stage_free: the math warps of every CTA that
//                 quantizer warps if there are any          shares an operand with this one
//   its tokens    landed: TMA's bytes                       stage_free (only where they are to be quantized)
//   upconverted tokens   a counter in global memory for each       never
//                 section (only if they are streamed)
//   chunk         chunk_full: each scale lane's copies      chunk_free: the math warps
//   staging       a barrier of its warpgroup                the same, once TMA has read it
//   inbox         inbox_full: the cluster's bytes           never: such a CTA has one tile
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sm90/mxfp8_gemm/epilogue.cuh"
#include "sm90/mxfp8_gemm/feed.cuh"
#include "sm90/mxfp8_gemm/mainloop.cuh"
#include "sm90/mxfp8_gemm/quantizing_loop.cuh"

namespace fp8blk::sm90::mxfp8 {

// One thread of each warp calls.
template <class T>
__device__ __forceinline__ void set_up(const Arguments& args, int warp) {
  const auto init = [](const auto& ring, int arrivals) {
#pragma unroll
    for (const Barrier& barrier : ring) barrier.init(arrivals);
  };
  if (warp == 0) {
    init(barriers().stage_full, T::kQuantizes ? 4 : 1);
  } else if (warp == 1) {
    init(barriers().stage_free, T::kMathWarps * args.plan.cluster_rows * args.plan.cluster_columns);
  } else if (warp == 2) {
    init(barriers().chunk_full, 32 * scale_warps<T>(args));
    init(barriers().chunk_free, T::kMathWarps);
    barriers().inbox_full.init(1);
  } else if (warp == 3) {
    if constexpr (T::kQuantizes) init(barriers().landed, 1);
  } else if (warp == 4) {
    prefetch_descriptor(&args.w_map);
    prefetch_descriptor(&args.token_map);
    if (args.has_out_map) prefetch_descriptor(&args.out_map);
  }
  cutlass::arch::fence_barrier_init();
}

template <class T>
__device__ __forceinline__ void compute_tiles(const Arguments& args, const Role& role, int warp) {
  Mainloop<T> mainloop(args, warp);
  Sums<T> sums{};
  // In this order, or kernels would queue up on the SMs, two CTAs of the same one to an SM.
  wait_for_previous_kernel();
  let_next_kernel_start();
  for_each_unit(args, [&](unsigned unit) {
    // Tall tiles have no registers to hold the bias in, and short ones no time to wait for it.
    constexpr bool kShort = T::kFragments <= 4;
    if constexpr (!kShort) mainloop.run(sums, role.end_block - role.first_block);
    const Tile tile = args.scheduler.locate_dense(unit, role.tile_rank);
    const Finish<T> finish(args, tile, warp);
    if constexpr (kShort) mainloop.run(sums, role.end_block - role.first_block);

    uint32_t fragments = ~0u;
    if constexpr (T::kCanSplit) {
      if (args.plan.splits > 1) fragments = sum_over_cluster<T>(args, sums, warp, role.split_rank);
    }
    if constexpr (T::kStagesOutput) {
      if (args.has_out_map && store_by_tma<T>(args, tile, sums, finish, recomputed_from(warp))) return;
    }
    finish.store_by_lanes(sums, fragments);
    // The next tile's first wgmma ignores them, but ptxas would keep them through the recomputing.
#pragma unroll
    for (float& sum : sums) sum = 0;
  });
  if constexpr (T::kStagesOutput) cute::tma_store_wait<0>();
}

template <class T>
__device__ __forceinline__ void compute_tiles_after_weight_pass(const Arguments& args, const Role& role,
                                                                int warp) {
  QuantizingLoop<T> loop(args, warp);
  wait_for_previous_kernel();
  let_next_kernel_start();
  for_each_unit(args, [&](unsigned unit) {
    Sums<T> sums = {};
    loop.run(sums, role.end_block - role.first_block);
    const Tile tile = args.scheduler.locate_dense(unit, role.tile_rank);
    Finish<T>(args, tile, warp).store_by_lanes(sums, ~0u);
  });
}

template <class T, int kRegisters>
__device__ __forceinline__ void set_registers() {
  if constexpr (kRegisters > T::kLaunchRegisters) cutlass::arch::warpgroup_reg_alloc<kRegisters>();
  if constexpr (kRegisters < T::kLaunchRegisters) cutlass::arch::warpgroup_reg_dealloc<kRegisters>();
}

template <class T>
__global__ void __maxnreg__(T::kLaunchRegisters) mxfp8_kernel(const __grid_constant__ Arguments args) {
  // The shuffle shows ptxas that branches on the warp's index are uniform.
  const auto warp_index = [] { return int(__shfl_sync(~0u, threadIdx.x / 32, 0)); };
  if (const int warp = warp_index(); cute::elect_one_sync()) set_up<T>(args, warp);
  __syncthreads();
  const int warp = warp_index();
  const Role role(args);
  if (args.plan.cluster_size() > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  if (warp < T::kMathWarps) {
    set_registers<T, T::kMathRegisters>();
    if constexpr (T::kWeightPass) {
      compute_tiles_after_weight_pass<T>(args, role, warp);
    } else {
      compute_tiles<T>(args, role, warp);
    }
  } else if (warp < T::kMathWarps + 4) {
    set_registers<T, T::kFeedRegisters>();
    if (warp == T::kMathWarps) {
      if (cute::elect_one_sync()) load_stages<T>(args, role);
    } else if (T::kCanStream && warp > T::kMathWarps + scale_warps<T>(args)) {
      stream_tokens(args);
    } else if constexpr (!T::kWeightPass) {
      load_scales<T>(args, role, warp - T::kMathWarps - 1);
    }
  } else if constexpr (T::kQuantizes) {
    set_registers<T, T::kQuantizerRegisters>();
    quantize_stages<T>(args, role);
  }
}

}  // namespace fp8blk::sm90::mxfp8
