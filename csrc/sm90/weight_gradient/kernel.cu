// The weight gradient: a persistent, warp-specialized kernel, for one matrix or for each expert's.
//
//   warp   does                                          file
//   feed   finds the CTA's tiles, and loads for them     feed.cuh
//   math   multiply and promote, then store their sums   mainloop.cuh, epilogue.cuh
//
//   buffer        is ready at                    is free at
//   stage         full: the feed, and its bytes  free: the math warps of the whole cluster
//   its scales    the same                       `free` of the next stage, as their ring is one longer
//   tile slot     `full` of its first stage      `free` of a later tile's stage, for the same reason
//   a warp's box  the warp's own fence           the end of TMA's read, which the warp waits for
#include <cutlass/arch/reg_reconfig.h>

#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "quantize/strip.cuh"
#include "sm90/weight_gradient/epilogue.cuh"
#include "sm90/weight_gradient/feed.cuh"
#include "sm90/weight_gradient/sum_splits.cuh"

namespace fp8blk::sm90::weight_gradient {
namespace {

__device__ __forceinline__ void compute_tiles(const Arguments& args, const TensorMaps& maps, int warp) {
  Mainloop mainloop(args.schedule.cluster, warp);
  const unsigned shift = args.schedule.cluster - 1,
                 count = ceil_div(args.schedule.items - (blockIdx.x >> shift), gridDim.x >> shift);
#pragma unroll 1
  for (unsigned done = 0; done < count; ++done) {
    const Tile& tile = Shared::get().tiles[done % kTileSlots];
    Sum sum = {};
    mainloop.acquire();
    // The shuffles show the compiler that the branches around wgmma are uniform.
    const int blocks = __shfl_sync(~0u, tile.blocks, 0);
    if (__shfl_sync(~0u, tile.halves, 0) == 2) {
      mainloop.run<2>(sum, blocks);
    } else {
      mainloop.run<1>(sum, blocks);
    }
    const bool is_partial = __shfl_sync(~0u, tile.is_partial, 0);
    with_float_type(is_partial ? Element::kFloat32 : args.params.out.element, [&](auto element) {
      store_sums<decltype(element)::value>(sum, Tile(tile), is_partial ? maps.partial_sums : maps.out,
                                           args.params.adds && !is_partial, warp);
    });
  }
  cute::tma_store_wait<0>();
}

__global__ void __launch_bounds__(kThreads, 1)
    weight_gradient_kernel(const __grid_constant__ Arguments args, const __grid_constant__ TensorMaps maps) {
  Shared& shared = Shared::get();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1), shared.free[threadIdx.x].init(kMathWarps * args.schedule.cluster);
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  cute::cluster_sync();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp >= kMathWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kFeedRegisters>();
    if (warp == kMathWarps && cute::elect_one_sync()) feed(args, maps);
    __syncwarp();
  } else {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    compute_tiles(args, maps, warp);
  }
  cute::cluster_sync();  // the other CTA may still be arriving on this one's barriers
}

}  // namespace

void launch_product(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  const int cluster = schedule.cluster;
  TensorMaps maps{};
  const auto describe = [&](CUtensorMap& codes_map, CUtensorMap& scales_map, const View& codes,
                            const View& scales, int rows, int tile_rows, int box_rows) {
    encode_tensor_map(codes_map, codes,
                      {CU_TENSOR_MAP_DATA_TYPE_UINT8, kBlockK, rows, params.blocks, kBlockK, box_rows,
                       CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B});
    encode_tensor_map(scales_map, scales,
                      {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, rows, params.blocks, 1, tile_rows, 1,
                       CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_256B});
  };
  describe(maps.a, maps.a_scales, params.a, params.a_scales, params.rows, kRows, kHalfRows / cluster);
  describe(maps.b, maps.b_scales, params.b, params.b_scales, params.columns, kColumns, kColumns);
  const auto describe_sums = [](CUtensorMap& map, const View& sums, int columns, int rows, int matrices) {
    const int bytes = bytes_of(sums.element);
    encode_tensor_map(
        map, sums,
        {bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, columns, rows,
         matrices, kBoxBytes / bytes, kBoxRows, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE});
  };
  describe_sums(maps.out, params.out, params.columns, params.rows, params.experts);
  if (schedule.splits > 1)
    describe_sums(maps.partial_sums, params.partial_sums, kColumns, kRows, schedule.partial_tiles());
  const Arguments args{params, schedule};
  launch(weight_gradient_kernel,
         {dim3(least(schedule.items, schedule.clusters) * cluster), kThreads, sizeof(Shared), cluster},
         stream, args, maps);
  if (schedule.splits > 1) launch_sum_splits(args, stream);
}

}  // namespace fp8blk::sm90::weight_gradient
