// The sm90 GEMM: one persistent, warp-specialized kernel for dense, masked and grouped products.
//
//   warp        does                                                       file
//   scheduler   finds the CTA's tiles, prefetches weights, stores tiles    schedule_tiles.cuh
//   TMA         loads codes into the ring of stages                        load_codes.cuh
//   scale (2)   load scales into the ring of chunks, and the bias          load_scales.cuh
//   quantizer   in some variants: turn a stage's tokens into codes         quantize_tokens.cuh
//   math        multiply and promote, then stage the result                mainloop.cuh, epilogue.cuh
//
//   buffer        is ready at                          is free at
//   tile slot     tile_full: the scheduler             tile_free: every other warp
//   its bias      bias_full: the second scale warp     tile_free
//   stage         stage_full: TMA's bytes, and its     stage_free: the math warps of every CTA that shares
//                 quantizer warp if there are any      operands with this one
//   its tokens    tokens_full: TMA's bytes             stage_free (only where they are yet to be quantized)
//   chunk         chunk_full: one scale warp           chunk_free: the math warps
//   staged tile   staging_full: the math warps         staging_free: the scheduler, once TMA has read it
//   inbox         inbox_full: the cluster's bytes      inboxes_ready: every CTA that shares the tile's K
//   outbox        a barrier of the math warps          mail_delivered: every such CTA, once its inbox is full
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/sm90/load_codes.cuh"
#include "gemm/sm90/load_scales.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/quantize_tokens.cuh"
#include "gemm/sm90/schedule_tiles.cuh"
#include "gemm/sm90/split_k.cuh"

namespace fp8blk::sm90 {

template <int kCount>
__device__ __forceinline__ void init(const Barrier (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) barriers[i].init(arrivals);
}

// One thread of each warp calls. Barriers can only be set up one by one, and the first use of each line of
// the arguments misses the constant cache, so the warps share out both.
template <class T>
__device__ __forceinline__ void set_up(const Arguments& args, int warp) {
  constexpr int kLineWords = 16, kLastWord = (sizeof(Arguments) - offsetof(Arguments, params)) / 4 - 1;
  const uint32_t word = reinterpret_cast<const uint32_t*>(&args.params)[min(warp * kLineWords, kLastWord)];
  Control& control = control_block();
  if (warp == 0) {
    init(control.stage_full, 1 + T::kQuantizes);
  } else if (warp == 1) {
    init(control.stage_free, T::kMathWarps * args.plan.cluster_rows * args.plan.cluster_columns);
  } else if (warp == 2) {
    init(control.tile_full, 1);
    init(control.bias_full, 1);
    init(control.tile_free, T::kMathWarps + 3 + T::kQuantizerWarps);
  } else if (warp == 3) {
    init(control.chunk_full, 1);
    init(control.chunk_free, T::kMathWarps);
    control.staging_full.init(T::kMathWarps);
    control.staging_free.init(1);
    control.previous_kernel_done.init(1);
  } else if (warp == 4) {
    cute::prefetch_tma_descriptor(&args.w_map);
    cute::prefetch_tma_descriptor(&args.a_map);
  } else if (warp == 5) {
    control.inboxes_ready.init(args.plan.splits);
    control.inbox_full.init(1);
    control.mail_delivered.init(args.plan.splits);
  } else if (warp == 6) {
    if constexpr (T::kQuantizes) init(control.tokens_full, 1);
    if (args.has_out_map) cute::prefetch_tma_descriptor(&args.out_map);
  }
  cutlass::arch::fence_barrier_init();
  control.sinks[warp] = word;
}

template <class T>
__device__ __forceinline__ void compute_tiles(const Arguments& args, const ClusterRole& role, int warp) {
  Mainloop<T> mainloop(args, warp);
  uint32_t staging_phase = 0;
  // In this order, or kernels would queue up on the SMs, two CTAs of the same one to an SM.
  wait_for_previous_kernel();
  let_next_kernel_start();
  for_each_tile(control_block(), [&](const Tile& tile, Cursor slot) {
    Accumulator<T> sum;
    // The shuffle shows the compiler that the branches around wgmma are uniform.
    mainloop.run(sum, role.blocks.end - role.blocks.begin, __shfl_sync(~0u, tile.row_end - tile.row, 0));

    const float* bias = nullptr;
    if (args.params.bias.data != nullptr) {
      slot.wait_full(control_block().bias_full);
      bias = Shared<T>{args.layout}.bias(slot.index);
    }
    if (args.plan.splits > 1) {
      reduce_and_store_tile<T>(args, Tile(tile), sum, bias, recomputed_from(warp), role.split_rank);
    } else {
      if (args.layout.staging == 0) sync_math_warps<T>();  // all must be done with the stages
      store_tile<T>(args, Tile(tile), sum, bias, recomputed_from(warp), staging_phase);
    }
  });
}

template <class T>
__global__ void __maxnreg__(T::kLaunchRegisters) gemm_kernel(const __grid_constant__ Arguments args) {
  // The shuffle shows ptxas that branches on the warp's index are uniform (tests/test_machine_code.py).
  const auto warp_index = [] { return int(__shfl_sync(~0u, threadIdx.x / 32, 0)); };
  if (const int warp = warp_index(); cute::elect_one_sync()) set_up<T>(args, warp);
  __syncthreads();
  const int warp = warp_index();
  const ClusterRole role(args);
  if (args.plan.cluster_size() > 1) {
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
    } else if (warp < T::kMathWarps + 4) {
      load_scales<T>(args, role, warp - T::kMathWarps - 2);
    } else if constexpr (T::kQuantizes) {
      quantize_tokens<T>(args, role, warp - T::kMathWarps - 4);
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
