// The sm90 GEMM: one persistent, warp-specialized kernel for dense, masked and grouped products.
//
//   warp        does                                                          file
//   scheduler   finds the CTA's tiles, prefetches weights to L2, loads bias   schedule_tiles.cuh
//   TMA         loads codes into the ring of stages                           load_codes.cuh
//   scale       load scales into the stages, or quantize tokens into them     load_scales.cuh
//   math        multiply and promote, then store                              mainloop.cuh, epilogue.cuh
//
//   buffer      is ready at                                    is free at
//   tile slot   tile_full: the scheduler                       tile_free: every other warp
//   its bias    bias_full: the scheduler                       tile_free
//   stage       stage_full: TMA's bytes and one scale warp     stage_free: the math warps of every CTA that
//                                                              shares operands with this one
//   patch       private to a math warp                         its last TMA store has been read
//   inbox       partial_sums_full: the cluster's bytes         used once (split_k.cuh)
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/sm90/load_codes.cuh"
#include "gemm/sm90/load_scales.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/schedule_tiles.cuh"
#include "gemm/sm90/split_k.cuh"

namespace fp8blk::sm90 {

__device__ __forceinline__ void mark(const Arguments& args, int i) {  // EXPERIMENT
  if (args.trace != nullptr && threadIdx.x == 0) {
    unsigned long long t;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
    if (i == 7) {
      unsigned sm;
      asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
      t = sm;
    }
    args.trace[blockIdx.x * 8 + i] = t;
  }
}

template <class T>
__device__ __forceinline__ void set_up_barriers(const Arguments& args, const ClusterRole& role) {
  Control& control = Shared<T>{args.layout}.control();
  const int lane = lane_index();
  if (lane < kMaxStages) {
    control.stage_full[lane].init(2);
    control.stage_free[lane].init(T::kMathWarps * args.plan.cluster_rows * args.plan.cluster_columns);
  }
  if (lane < kTileSlots) {
    control.tile_full[lane].init(1);
    control.bias_full[lane].init(1);
    control.tile_free[lane].init(T::kMathWarps + T::kScaleWarps + 1);
  }
  if (lane == 0 && args.plan.splits > 1) {
    control.partial_sums_full.init(1);
    control.partial_sums_full.arrive_and_expect_tx(owned_fragments<T>(args.plan.splits, role.split_rank) *
                                                   args.plan.splits * kFragmentBytes);
  }
  cutlass::arch::fence_barrier_init();
}

template <class T>
__device__ __forceinline__ void compute_tiles(const Arguments& args, const ClusterRole& role, int warp) {
  const Shared<T> shared{args.layout};
  Mainloop<T> mainloop(args, warp);
  mark(args, 1);
  wait_for_previous_kernel();
  if (args.trace) {
    mark(args, 2);
    shared.control().stage_full[0].wait(0);
    mark(args, 3);
  }                                                     // EXPERIMENT
  if (args.plan.trigger == 1) let_next_kernel_start();  // EXPERIMENT
  for_each_tile(shared.control(), [&](const Tile& tile, Cursor slot) {
    Accumulator<T> sum;
    // The shuffle shows the compiler that the branches around wgmma are uniform.
    mainloop.run(sum, role.blocks.end - role.blocks.begin, __shfl_sync(~0u, tile.row_end - tile.row, 0));

    mark(args, 4);
    const float* bias = nullptr;
    if (args.params.bias.data != nullptr) {
      slot.wait_full(shared.control().bias_full);
      bias = shared.bias(slot.index);
    }
    if (args.plan.splits > 1) {
      reduce_and_store_tile<T>(args, Tile(tile), sum, bias, warp, role.split_rank);
    } else {
      // The patches then lie in the stages.
      if (args.plan.single_tile) cutlass::arch::NamedBarrier::sync(32 * T::kMathWarps, 0);
      store_tile<T>(args, Tile(tile), sum, bias, warp);
    }
  });
  if (!T::kSwapped && lane_index() == 0) cute::tma_store_wait<0>();
  mark(args, 5);
  mark(args, 7);
}

template <class T>
__global__ void __maxnreg__(T::kLaunchRegisters) gemm_kernel(const __grid_constant__ Arguments args) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  mark(args, 0);
  const ClusterRole role(args);
  if (args.plan.trigger == 0) let_next_kernel_start();
  if (warp == 0) set_up_barriers<T>(args, role);
  if (warp == 1 && lane_index() == 0) {
    if (args.plan.prefetch_blocks > 0) cute::prefetch_tma_descriptor(&args.w_prefetch_map);
    cute::prefetch_tma_descriptor(&args.w_map);
    if constexpr (!T::kQuantizes) cute::prefetch_tma_descriptor(&args.a_map);
    if (args.has_out_map) cute::prefetch_tma_descriptor(&args.out_map);
  }
  __syncthreads();
  if (args.plan.cluster_rows * args.plan.cluster_columns > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  constexpr bool kMovesRegisters = T::kMathRegisters != T::kFeedRegisters;
  if (warp < T::kMathWarps) {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<T::kMathRegisters>();
    compute_tiles<T>(args, role, warp);
  } else {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<T::kFeedRegisters>();
    if (warp == T::kMathWarps) {
      load_codes<T>(args, role);
    } else if (warp == T::kMathWarps + 1) {
      schedule_tiles<T>(args, role);
    } else {
      load_scales<T>(args, role, warp - T::kMathWarps - 2);
    }
  }
}

template <int kShard>
Kernel kernel_in_shard(int variant) {
  return [&]<int... kPlaces>(std::integer_sequence<int, kPlaces...>) {
    const Kernel kernels[] = {gemm_kernel<Traits<kPlaces * kShards + kShard>>...};
    return kernels[variant / kShards];
  }(std::make_integer_sequence<int, ceil_div(kVariantCount - kShard, kShards)>{});
}

}  // namespace fp8blk::sm90
