// The sm90 GEMM: one persistent, warp-specialized kernel for dense, masked and grouped products.
//
//   warp        does                                                       file
//   scheduler   finds the CTA's tiles, prefetches weights, stores tiles    schedule_tiles.cuh
//   TMA         loads codes into the ring of stages                        load_codes.cuh
//   scale (2)   load scales into the ring of chunks, and the bias          load_scales.cuh
//   quantizer   in some variants: turn a stage's tokens into codes         quantize_tokens.cuh
//               or in a paired one, make them for both CTAs                quantize_for_pair.cuh
//   math        multiply and promote, then stage the result                mainloop.cuh, epilogue.cuh
//
//   buffer        is ready at                          is free at
//   tile slot     tile_full: the scheduler             tile_free: every other warp
//   its columns   columns_full: the second scale warp  tile_free
//   stage         stage_full: TMA's bytes, and its     stage_free: the math warps of every CTA that shares
//                 quantizer warps if there are any     operands with this one
//   its tokens    tokens_full: TMA's bytes             stage_free (only where they are yet to be quantized)
//   chunk         chunk_full: a scale warp, and TMA    chunk_free: the math warps
//   staged tile   staging_full: the math warps         staging_free: the scheduler, once TMA has read it
//   inbox         inbox_full: the cluster's bytes      inboxes_ready: every CTA that shares the tile's K
//
// Beside the streaming quantizer (stream_tokens.cu), a scale warp waits for a chunk's tokens before it fills
// the chunk, and tells the TMA warp through chunk_made, which chunk_free frees too.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sm90/fp8_gemm/load_codes.cuh"
#include "sm90/fp8_gemm/load_scales.cuh"
#include "sm90/fp8_gemm/mainloop.cuh"
#include "sm90/fp8_gemm/quantize_for_pair.cuh"
#include "sm90/fp8_gemm/quantize_tokens.cuh"
#include "sm90/fp8_gemm/schedule_tiles.cuh"
#include "sm90/fp8_gemm/split_k.cuh"
#include "sm90/fp8_gemm/swiglu_epilogue.cuh"

namespace fp8blk::sm90::fp8 {

template <int kCount>
__device__ __forceinline__ void init(const Barrier* barriers, int arrivals) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) barriers[i].init(arrivals);
}

// Barriers can only be set up one by one, so the math warps share them out.
template <class T>
__device__ __forceinline__ void set_up_barriers(const Arguments& args, int warp) {
  Control& control = control_block();
  if (warp >= kSetUpWarps) return;
  if (cute::elect_one_sync()) {
    if (warp < 3) {
      const int readers = T::kMathWarps * args.plan.cluster_rows * args.plan.cluster_columns;
      const int quantizers =
          T::kQuantizes && args.plan.quantizers_share_blocks ? T::kQuantizerWarps : T::kQuantizes;
      init<kMaxStages>(control.stage_full + warp * kMaxStages, warp == 0   ? 1 + quantizers
                                                               : warp == 1 ? readers
                                                                           : 1);
    } else {
      if constexpr (T::kQuantizes) init<kMaxStages>(control.tokens_full, 1);
      init<kTileSlots>(control.tile_free, T::kMathWarps + 3 + T::kQuantizerWarps);
      init<kChunkSlots>(control.chunk_free, T::kMathWarps);
      control.staging_full.init(T::kMathWarps);
      control.inboxes_ready.init(args.plan.splits), control.inbox_full.init(1);
    }
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  release_lone_warps();
}

template <class T>
__device__ __forceinline__ void compute_tiles(const Arguments& args, const ClusterRole& role, int warp) {
  Mainloop<T> mainloop(args, warp);
  uint32_t staging_phase = 0;
  const int blocks = recomputed_from(role.blocks.end - role.blocks.begin);  // now, and not after a wait
  // In this order, or kernels would queue up on the SMs, two CTAs of the same one to an SM.
  wait_for_inputs(args);
  if (args.trigger_chunk == 0) let_next_kernel_start();  // or a scale warp does
  // With an M tail's second mainloop nvcc would make this a call, and ptxas would serialize the wgmmas.
  for_each_tile(control_block(), [&](const Tile& tile, Cursor slot) __attribute__((always_inline)) {
    Accumulator<T> sum;
    MTailFragment tail_sum = {};
    // The shuffle shows the compiler that the branches around wgmma are uniform.
    if constexpr (T::kMTail) {
      mainloop.run_with_m_tail(sum, tail_sum, blocks, m_tail_slice<T>(args, __shfl_sync(~0u, tile.row, 0)),
                               warp);
    } else {
      mainloop.skip_token_scales(scales_before<T>(args, tile));
      mainloop.run(sum, blocks, __shfl_sync(~0u, tile.row_end - tile.row, 0));
      mainloop.skip_token_scales(-scales_before<T>(args, tile));
    }

    Columns<T> columns;
    if (__builtin_expect(args.has_columns, 0)) {
      const Shared<T> shared{args.layout};
      slot.wait_full(control_block().columns_full);
      if (args.scales_columns) columns.scales = shared.column_scales(slot.index);
      if (args.params.bias.data != nullptr) columns.bias = shared.bias(slot.index);
    }
    if constexpr (T::kSwiglu) {
      store_swiglu_tile<T>(args, Tile(tile), sum, recomputed_from(warp));
    } else if (!T::kPaired && !T::kMTail && args.plan.splits > 1) {
      reduce_and_store_tile<T>(args, Tile(tile), sum, columns, recomputed_from(warp), role.split_rank);
    } else {
      if (args.layout.staging == 0) sync_math_warps<T>();  // all must be done with the stages
      store_tile<T>(args, Tile(tile), sum, columns, recomputed_from(warp), staging_phase);
    }
    if constexpr (T::kMTail) store_m_tail<T>(args, Tile(tile), tail_sum, columns, recomputed_from(warp));
  });
}

template <class T>
__device__ __forceinline__ void run_warps(const Arguments& args, const TensorMaps& maps) {
  // The shuffle shows ptxas that branches on the warp's index are uniform, which a machine-code test checks.
  const auto warp_index = [] { return int(__shfl_sync(~0u, threadIdx.x / 32, 0)); };
  const int warp = warp_index();

  constexpr bool kMovesRegisters = T::kMathRegisters != T::kFeedRegisters;
  if (T::kPaired && warp >= T::kMathWarps + 4) {
    if constexpr (T::kPaired) {
      cutlass::arch::warpgroup_reg_dealloc<T::kQuantizerRegisters>();
      quantize_for_pair<T>(args, maps, ClusterRole(args), warp - T::kMathWarps - 4);
    }
  } else if (warp >= T::kMathWarps) {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<T::kFeedRegisters>();
    const ClusterRole role(args);
    if (warp == T::kMathWarps) {
      load_codes<T>(args, maps, role);
    } else if (warp == T::kMathWarps + 1) {
      schedule_tiles<T>(args, maps, role);
    } else if (warp < T::kMathWarps + 4) {
      load_scales<T>(args, maps, role, warp - T::kMathWarps - 2);
    } else if constexpr (T::kQuantizes && !T::kPaired) {
      quantize_tokens<T>(args, role, warp - T::kMathWarps - 4);
    }
  } else {
    set_up_barriers<T>(args, warp);
    meet_cta<T>(args), meet_cluster(args);
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<T::kMathRegisters>();
    compute_tiles<T>(args, ClusterRole(args), warp_index());
  }
}

template <class T>
__global__ void __maxnreg__(T::kLaunchRegisters)
    gemm_kernel(const __grid_constant__ Arguments args, const __grid_constant__ TensorMaps maps) {
  run_warps<T>(args, maps);
}

template <class T>
__global__ void __maxnreg__(T::kLaunchRegisters)
    specialized_gemm_kernel(const __grid_constant__ SpecializedArguments specialized,
                            const __grid_constant__ TensorMaps maps) {
  run_warps<SpecializedTraits<T>>(specialized.expanded(T::kSwapAB, kBlockK / T::kParts), maps);
}

template <class T>
Kernels kernels_of() {
  if constexpr (T::kVariant.has_specialized_form()) {
    return {gemm_kernel<T>, specialized_gemm_kernel<T>};
  } else {
    return {gemm_kernel<T>, nullptr};
  }
}

template <int kShard>
Kernels kernels_in_shard(int variant) {
  return [&]<int... kPlaces>(std::integer_sequence<int, kPlaces...>) {
    const Kernels kernels[] = {kernels_of<Traits<kPlaces * kShards + kShard>>()...};
    return kernels[variant / kShards];
  }(std::make_integer_sequence<int, ceil_div(kVariantCount - kShard, kShards)>{});
}

}  // namespace fp8blk::sm90::fp8
