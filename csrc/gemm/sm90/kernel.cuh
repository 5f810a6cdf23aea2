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

#include "gemm/sm90/gated_epilogue.cuh"
#include "gemm/sm90/load_codes.cuh"
#include "gemm/sm90/load_scales.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/quantize_for_pair.cuh"
#include "gemm/sm90/quantize_tokens.cuh"
#include "gemm/sm90/schedule_tiles.cuh"
#include "gemm/sm90/split_k.cuh"

namespace fp8blk::sm90 {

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
  // With a rim's second mainloop nvcc would make this a call, and ptxas would serialize the wgmmas.
  for_each_tile(control_block(), [&](const Tile& tile, Cursor slot) __attribute__((always_inline)) {
    Accumulator<T> sum;
    RimFragment rim_sum = {};
    // The shuffle shows the compiler that the branches around wgmma are uniform.
    if constexpr (T::kRimmed) {
      mainloop.run_with_rim(sum, rim_sum, blocks, rim_piece<T>(args, __shfl_sync(~0u, tile.row, 0)), warp);
    } else {
      mainloop.run(sum, blocks, __shfl_sync(~0u, tile.row_end - tile.row, 0));
    }

    Columns<T> columns;
    if (__builtin_expect(args.has_columns, 0)) {
      const Shared<T> shared{args.layout};
      slot.wait_full(control_block().columns_full);
      if (args.scales_columns) columns.scales = shared.column_scales(slot.index);
      if (args.params.bias.data != nullptr) columns.bias = shared.bias(slot.index);
    }
    if constexpr (T::kGated) {
      store_gated_tile<T>(args, Tile(tile), sum, recomputed_from(warp));
    } else if (!T::kPaired && !T::kRimmed && args.plan.splits > 1) {
      reduce_and_store_tile<T>(args, Tile(tile), sum, columns, recomputed_from(warp), role.split_rank);
    } else {
      if (args.layout.staging == 0) sync_math_warps<T>();  // all must be done with the stages
      store_tile<T>(args, Tile(tile), sum, columns, recomputed_from(warp), staging_phase);
    }
    if constexpr (T::kRimmed) store_rim<T>(args, Tile(tile), rim_sum, columns, recomputed_from(warp));
  });
}

template <class T>
__device__ __forceinline__ void run_warps(const Arguments& args, const TensorMaps& maps) {
  // The shuffle shows ptxas that branches on the warp's index are uniform (tests/test_machine_code.py).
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
    lean_gemm_kernel(const __grid_constant__ LeanArguments lean, const __grid_constant__ TensorMaps maps) {
  run_warps<T>(lean.expanded(T::kSwapped), maps);
}

template <class T>
Kernels kernels_of() {
  if constexpr (T::kVariant.has_lean_form()) {
    return {gemm_kernel<T>, lean_gemm_kernel<T>};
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

}  // namespace fp8blk::sm90
