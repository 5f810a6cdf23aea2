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
//   buffer           is ready at                        is free at
//   stage            stage_full: TMA                    stage_free: the part's math warps
//   a part's sums    the math warps' named barrier
//   inbox            inbox_full: the other CTAs' totals
//
// Most of this code runs once, and a hundred instructions in every math warp take a third of a microsecond.
// So the host works out what it can, and loads are started before anything is done with earlier ones.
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

__device__ __forceinline__ int warp_index(int thread) { return uniform(unsigned(thread) / 32); }

// Behind the launch that prepares the tokens, the exponents and the bias are final before the wait.
template <class T>
__device__ __forceinline__ void compute_slab(const Arguments& args, int index) {
  constexpr bool kHasSpareRegisters = T::kTokens <= 16;
  if constexpr (T::kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<T::kMathRegisters>();
  const MathWarp<T> warp(args, index);
  ExponentLoader<T> exponents(args, warp);
  exponents.start_loading();  // first of all, or they would queue behind the weights
  if (args.splits > 1) cute::cluster_arrive_relaxed();
  Finish finish;
  if constexpr (kHasSpareRegisters) load_biases(args, warp, finish.biases);
  const Reduction<T> early(args, warp);
  uint32_t tops[2];
  bool strays = !exponents.finish(quad_exponents(args, warp), tops);
  __syncwarp();
  meet(kSetUpBarrier, blockDim.x);
  wait_for_previous_kernel();
  strays |= has_large_scales(args, warp.part);
  let_next_kernel_start();
  strays = any_at_barrier(kFirstPartBarrier + warp.part.index, 128 * args.slabs, strays);
  Sums<T::kTokens> sums = {};
  Mainloop<T>(args, warp).run(sums, tops, strays, finish.scales);
  if constexpr (kHasSpareRegisters) {
    args.stores_from_registers ? store_from_registers(args, warp, sums, finish) : early.run(sums, finish);
  } else {
    const MathWarp<T> again(args, warp_index(recomputed_from(threadIdx.x)) - kMostParts);
    load_biases(args, again, finish.biases);
    if (args.stores_from_registers) return store_from_registers(args, again, sums, finish);
    Reduction<T>(args, again).run(sums, finish);
  }
}

template <class T>
__device__ __forceinline__ void feed_part(const Arguments& args, int index) {
  Control& control = control_block();
  if constexpr (T::kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<T::kFeedRegisters>();
  // Each warp fetches one line of the arguments for all.
  const int word = reinterpret_cast<const int*>(&args)[(index + 1) * 16];
  if (cute::elect_one_sync()) {
    prefetch_descriptor(index % 2 ? &args.token_map : &args.weight_map);
    init_all(control.stage_full[index], 1), init_all(control.stage_free[index], 4 * args.slabs);
    if (index == kMostParts - 1 && args.splits > 1) {
      const int owners = args.by_splits.divide(4 * args.slabs * args.parts + args.splits - 1 - blockIdx.x);
      control.inbox_full.init(max(owners, 1));
    }
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  asm volatile("bar.arrive %0, %1;" ::"n"(kSetUpBarrier), "r"(blockDim.x) : "memory");
  if (args.splits > 1) cute::cluster_arrive_relaxed();
  if (index < args.parts && cute::elect_one_sync()) fill_stages(args, Part<T>(args, index));
  __syncwarp();
  *static_cast<volatile int*>(&control.sink) = word;
  if (args.splits > 1)
    cute::cluster_wait();  // the barrier can hang if a warp that has arrived ends before it
}

// The first warpgroup loads. There are as many others as the plan has slabs in all parts.
template <class T>
__global__ void __maxnreg__(T::kRegisters) mxfp4_decode(const __grid_constant__ Arguments args) {
  const int warp = warp_index(threadIdx.x);
  if (warp < kMostParts) {
    feed_part<T>(args, warp);
  } else {
    compute_slab<T>(args, warp - kMostParts);
  }
}

}  // namespace fp8blk::sm90::mxfp4::decode
