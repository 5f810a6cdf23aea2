// The chain's kernel. Between two products the weights keep streaming into shared memory, which holds several
// microseconds of them, so DRAM does not wait while a result is summed, normalized and quantized.
//
//   warp           does                                                         file
//   weights        loads the units of all steps into the ring of stages         feed.cuh
//   tokens         waits for a step's input, and loads it into the same stages  feed.cuh
//   math (8)       multiply a segment, and write its sums to the workspace      mainloop.cuh
//   finishing (8)  count the segment, and finish its group if it came last      finish.cuh
//
//   buffer            is ready at                                  is free at
//   stage             box_full (2) and tokens_full: TMA's bytes    stage_free: the math warps
//   a segment's sums  kSumsStored: the math warps                  the next step's `ready`
//   a group's sums    its counter of arrivals: all of its units    the same
//   a step's input    its counter `ready`: all of its groups       (written once)
//
// A small kernel in front quantizes the first input and clears the counters. It lets this one start only
// after its own wait, so the weights can be read at once. The CTAs wait for each other, so the launch is
// cooperative.
#include <cutlass/arch/reg_reconfig.h>

#include "common/global_memory.cuh"
#include "common/tensor_map.h"
#include "sm90/chain/feed.cuh"
#include "sm90/chain/finish.cuh"
#include "sm90/chain/launch.h"
#include "sm90/chain/mainloop.cuh"

namespace fp8blk::sm90::chain {
namespace {

// Keeps DRAM busy until the chain's kernel has set itself up. A thread takes a row of the CTA's first units.
__device__ __forceinline__ void prefetch_first_units(const Arguments& args, int row) {
  const Step& step = args.plan.steps[0];
  const Run run = step.run_of(blockIdx.x);
  const int tile = step.by_depth.divide(run.begin), first = run.begin - tile * step.depth;
  const char* from = args.params.products[0].w.at(0, step.block_row(tile) * kTileRows + row, first * kUnitK);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (i < min(run.end - run.begin, step.depth - first)) {
      // Volatile, or ptxas drops it.
      asm volatile("{ .reg .b32 byte; ld.volatile.global.L2::256B.u8 byte, [%0]; }" ::"l"(from + i * kUnitK));
    }
  }
}

template <Element kElement>
__global__ void __maxnreg__(40) start_chain(const __grid_constant__ Arguments args) {
  if (threadIdx.x >= kTileRows) prefetch_first_units(args, threadIdx.x - kTileRows);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (Finisher<kElement>::needs_warp(args, threadIdx.x / 32)) {
#pragma unroll 1
    for (int group = blockIdx.x; group < args.plan.steps[0].depth * kUnitBlocks; group += gridDim.x)
      Finisher<kElement>(args, group).take_input();
  }
  if (blockIdx.x + 1 < gridDim.x) return;
#pragma unroll 1
  for (int byte = 16 * threadIdx.x; byte < args.plan.counter_bytes; byte += 16 * blockDim.x)
    *args.at<uint4>(byte) = {};
}

// They are first needed on the way from one product to the next.
__device__ __forceinline__ void prefetch_norm_weights(const Params& params) {
  if (blockIdx.x >= kSteps) return;
  const Product& product = params.products[blockIdx.x];
  if (product.norm_weight.data == nullptr) return;
#pragma unroll 1
  for (int byte = threadIdx.x * 32; byte < 2 * product.k; byte += kFinishThreads * 32)
    prefetch_to_l2(product.norm_weight.data + byte);
}

// For the finishing warps. Whether the segment's sums were the last that its group lacked.
__device__ __forceinline__ bool arrive_last(const Arguments& args, const Step& step, int group, int units) {
  bool& is_last = shared_memory().is_last;
  meet<kSumsStored>();
  if (threadIdx.x == 0) {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(args.at<uint32_t>(step.arrivals) + group), "r"(units)
                 : "memory");
    is_last = before + units == step.depth << step.is_gated;
  }
  meet<kFinishWarpsMeet>();
  return __shfl_sync(~0u, int{is_last}, 0);  // which shows ptxas that the warp stays together
}

// For the finishing warps, once they have written a group of the step's input.
__device__ __forceinline__ void count_ready(const Arguments& args, const Step& step) {
  meet<kFinishWarpsMeet>();
  if (threadIdx.x == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(args.at<char>(step.ready)) : "memory");
}

template <Element kElement>
__device__ __forceinline__ void finish_groups(const Arguments& args, int warp) {
  prefetch_norm_weights(args.params);
  wait_for_previous_kernel();
#pragma unroll 1
  for (Segments segment(args); segment.advance();) {
    const int group = segment.tile >> segment.step().is_gated;
    if (!arrive_last(args, segment.step(), group, segment.units)) continue;
    if (Finisher<kElement>::needs_warp(args, warp))
      Finisher<kElement>(args, group).finish_step(segment.index);
    if (segment.index + 1 < kSteps) count_ready(args, args.plan.steps[segment.index + 1]);
  }
}

__device__ __forceinline__ void multiply_segments(const Arguments& args, int warp) {
  load_weight_scales(args);
  wait_for_previous_kernel();
  Mainloop mainloop(warp);
  for (Segments segment(args); segment.advance();) {
    mainloop.run(segment.units,
                 shared_memory().weight_scales + segment.step().first_unit + segment.unit - segment.run.begin,
                 args.at<float>(args.plan.sums) + (blockIdx.x + segment.tile) * kTokens * kTileRows,
                 args.params.tokens);
    meet<kSumsStored>();
  }
  // Sooner, the next kernel's CTAs would crowd onto the few SMs that have none of these.
  let_next_kernel_start();
}

template <Element kElement>
__global__ void __maxnreg__(80)
    run_chain(const __grid_constant__ Arguments args, const __grid_constant__ TensorMaps maps) {
  Shared& shared = shared_memory();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // Barriers can only be set up one by one, so the warps share them out.
  if (cute::elect_one_sync()) {
    if (warp < kStages) {
      shared.box_full[2 * warp].init(1), shared.box_full[2 * warp + 1].init(1);
      shared.tokens_full[warp].init(1), shared.stage_free[warp].init(kMathThreads / 32);
      cutlass::arch::fence_barrier_init();
    } else if (warp - kStages < kSteps) {
      prefetch_descriptor(maps.weights + (warp - kStages));
    }
  }
  __syncthreads();

  if (warp < kFirstMathWarp) {
    cutlass::arch::warpgroup_reg_alloc<104>();
    finish_groups<kElement>(args, warp);
  } else if (warp < kWeightWarp) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    multiply_segments(args, warp - kFirstMathWarp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<48>();
    if (warp == kWeightWarp && cute::elect_one_sync()) load_weights(args, maps);
    if (warp == kWeightWarp + 1 && cute::elect_one_sync()) load_tokens(args);
  }
}

template <Element kElement>
void launch_for(const Arguments& args, const TensorMaps& maps, cudaStream_t stream) {
  static_assert(sizeof(Shared) <= kWholeSmBytes - 1024);  // which leaves room for a small kernel
  launch(start_chain<kElement>, {dim3(args.plan.ctas), kFinishThreads}, stream, args);
  launch(run_chain<kElement>,
         {.grid = dim3(args.plan.ctas),
          .threads = kThreads,
          .shared_bytes = sizeof(Shared),
          .cooperative = true},
         stream, args, maps);
}

// Its dimensions are those of a Box.
void encode_weight_map(CUtensorMap& map, const Product& product) {
  const int64_t row_stride = product.w.row_stride;
  encode_tensor_map(map, product.w.data, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                    {{kBlockK, 1, kBlockK},
                     {kSwizzleRows, row_stride, kSwizzleRows},
                     {product.k / kBlockK, kBlockK, kUnitBlocks},
                     {product.n / kSwizzleRows, kSwizzleRows * row_stride, kSlabRows / kSwizzleRows}},
                    CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace

void launch_chain(const Params& params, const Plan& plan, char* workspace, cudaStream_t stream) {
  const Arguments args{workspace, plan, params};
  TensorMaps maps;
  for (int i = 0; i < kSteps; ++i) encode_weight_map(maps.weights[i], params.products[i]);
  (params.x.element == Element::kBFloat16 ? launch_for<Element::kBFloat16>
                                          : launch_for<Element::kFloat16>)(args, maps, stream);
}

}  // namespace fp8blk::sm90::chain
