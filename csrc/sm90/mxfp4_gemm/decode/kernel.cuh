// The sm90 kernel for MXFP4 weights and a dense product of few rows, where the time to start and to end
// counts as much as the rest. A CTA has one tile. The weights are wgmma's 64-row side, and are upconverted in
// registers. K is cut into parts, in a CTA and across a cluster, which run by themselves until the end.
//
//   warp of a part   does                                                      file
//   loading          loads the weights, the tokens and their scales            feed.cuh
//   math (4 a slab)  load their exponents                                      load_exponents.cuh
//                    upconvert, multiply and promote                           mainloop.cuh
//                    add the parts, and store                                  epilogue.cuh
//
//   buffer   is ready at                        is free at
//   stage    stage_full: TMA                    stage_free: the part's math warps
//   inbox    inbox_full: every part's sums      the cluster's barrier
//
// Most of this code runs once, and then each instruction takes some nanoseconds. So the host works out what
// it can, and loads are started before anything is done with earlier ones.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sm90/mxfp4_gemm/decode/epilogue.cuh"
#include "sm90/mxfp4_gemm/decode/feed.cuh"
#include "sm90/mxfp4_gemm/decode/mainloop.cuh"

namespace fp8blk::sm90::mxfp4::decode {

// Whether the lane finds a token whose given scales could make relative sums overflow.
template <class T>
__device__ __forceinline__ bool has_large_scales(const Arguments& args, const Part<T>& part) {
  return args.largest_scales != nullptr &&
         args.largest_scales[part.row + min(int(threadIdx.x % 128), part.rows - 1)] > kLargestRelativeScale;
}

// Until the loading warps have set up the barriers.
template <class T>
__device__ __forceinline__ void meet_cta() {
  __syncwarp();
  asm volatile("barrier.sync 0, %0;" ::"n"(T::kThreads) : "memory");
}

template <class T>
__device__ __forceinline__ void compute_slab(const Arguments& args, int warp) {
  const Part<T> part(args, args.part_numbers >> warp / 4 * 8 & 0xFF);
  const int band = warp - 4 * args.slabs * part.index;
  const bool meets_cluster = args.splits > 1 && !args.layout.inbox_reuses_stages();  // or the epilogue does
  ExponentLoader<T> exponents(args, part, band);
  exponents.start_loading();  // first of all, or they would queue behind the weights
  if (meets_cluster) cute::cluster_arrive_relaxed();
  meet_cta<T>();
  if constexpr (T::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<T::kMathRegisters>();
  uint32_t tops[2];
  bool strays = !exponents.finish(quad_exponents(args, warp), tops);
  wait_for_previous_kernel();
  strays |= has_large_scales(args, part);
  let_next_kernel_start();
  if (meets_cluster) cute::cluster_wait();
  strays = any_at_barrier(kFirstWarpgroupBarrier + 4 + part.index, 128 * args.slabs, strays);
  Sums<T::kTokens> sums = {};
  Mainloop<T>(args, part, warp, band).run(sums, tops, strays);
  finish_tile(args, part, warp, band, sums);
}

template <class T>
__device__ __forceinline__ void feed_part(const Arguments& args, int index) {
  Control& control = control_block();
  // Each warp fetches one line of the arguments for all.
  const int word = reinterpret_cast<const int*>(&args)[index * 16];
  if (cute::elect_one_sync()) {
    prefetch_descriptor(index == kMostParts - 1 ? &args.token_map : &args.weight_map);
    init_all(control.stage_full[index], 1), init_all(control.stage_free[index], 4 * args.slabs);
    if (index == kMostParts - 1) control.inbox_full.init(args.splits > 1 ? 1 : 4 * args.slabs * args.parts);
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  asm volatile("barrier.arrive 0, %0;" ::"n"(T::kThreads) : "memory");
  if (args.splits > 1) cute::cluster_arrive_relaxed();
  if constexpr (T::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<T::kFeedRegisters>();
  if (index < args.parts && cute::elect_one_sync()) fill_stages(args, Part<T>(args, index));
  __syncwarp();
  *static_cast<volatile int*>(&control.sink) = word;
}

template <class T>
__global__ void __maxnreg__(T::kRegisters) mxfp4_decode(const __grid_constant__ Arguments args) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= T::kMathWarps) {
    feed_part<T>(args, warp - T::kMathWarps);
  } else if (warp < 4 * args.slabs * args.parts) {
    return compute_slab<T>(args, warp);
  } else {
    if (args.splits > 1) cute::cluster_arrive_relaxed();
    meet_cta<T>();
  }
  if (args.splits > 1)
    cute::cluster_wait();  // the barrier can hang if a warp that has arrived ends before it
}

}  // namespace fp8blk::sm90::mxfp4::decode
