// The sm90 kernel for MXFP4 weights and many rows. The tokens are wgmma's 64-row side, and a warpgroup
// upconverts the weights into shared memory, once for up to 256 of them. Persistent CTAs work in pairs, which
// share the loads of their tokens.
//
//   warp              does                                                  file
//   scheduling        finds the pair's items, and loads the weights         feed.cuh
//   token             loads the tokens and their scales                     feed.cuh
//   upconverting (4)  make the passes                                       make_passes.cuh
//   math (8)          multiply and promote                                  mainloop.cuh
//                     store or stage                                        epilogue.cuh
//   storing           stores a staged tile                                  epilogue.cuh
//
//   buffer        is ready at                                    is free at
//   item          item_full: the first CTA's scheduling warp     that CTA's item_free: the warps of both
//   codes, record codes_full: TMA                                codes_free: the upconverting warps
//   tokens        tokens_full: both CTAs' TMA                    tokens_free: both CTAs' math warps
//   pass          pass_full: the upconverting warps, which have  pass_free: the math warps
//                 seen tokens_full
//   staged tile   staged_full: the math warps                    staged_free: the storing warp
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sm90/mxfp4_gemm/prefill/epilogue.cuh"
#include "sm90/mxfp4_gemm/prefill/feed.cuh"
#include "sm90/mxfp4_gemm/prefill/make_passes.cuh"

namespace fp8blk::sm90::mxfp4::prefill {

constexpr int kMathRegisters = 216, kUpconvertingRegisters = 56, kFeedRegisters = 24;

template <class T>
__device__ __forceinline__ void set_up_barriers(const Arguments& args, int warp) {
  auto& shared = T::shared();
  constexpr int kItemReaders = kMathWarps + kUpconvertingWarps + 2 + T::kStaged;
  if (warp == 0) init_all(shared.item_full, 1), init_all(shared.item_free, 2 * kItemReaders);
  if (warp == 1) init_all(shared.tokens_full, 1), init_all(shared.tokens_free, 2 * kMathWarps);
  if (warp == 2) init_all(shared.codes_full, 1), init_all(shared.codes_free, kUpconvertingWarps);
  if (warp == 3) init_all(shared.pass_full, kUpconvertingWarps), init_all(shared.pass_free, kMathWarps);
  if (warp == 4) shared.staged_full.init(kMathWarps), shared.staged_free.init(1);
  if (warp == 5) prefetch_descriptor(&args.weight_map), prefetch_descriptor(&args.token_map);
  cutlass::arch::fence_barrier_init();
}

template <class T>
__device__ __forceinline__ void compute_items(const Arguments& args, int warp) {
  Mainloop<T> mainloop(warp);
  uint32_t finished = 0;
  // Were this a call, ptxas would await each wgmma.
  for_each_item<T>([&](const Item& item) __attribute__((always_inline)) {
    Sums sums = {};
    mainloop.run(sums, args.blocks, uniform(item.rows));
    if (args.bias.data != nullptr) add_bias(args, item, args.bias, sums);
    if constexpr (T::kStaged) {
      wait(T::shared().staged_free, ++finished % 2);
      (args.out.element == Element::kBFloat16 ? stage_tile<T, Element::kBFloat16>(warp, item.rows, sums)
                                              : stage_tile<T, Element::kFloat16>(warp, item.rows, sums));
      cutlass::arch::fence_view_async_shared();
      warp_arrive(T::shared().staged_full);
    } else {
      store_from_registers(args, item, warp, sums);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 1) mxfp4_prefill(const __grid_constant__ Arguments args) {
  const int warp = uniform(threadIdx.x / 32);
  if (args.redo != nullptr) {
    wait_for_previous_kernel();
    if (args.redo[0] == 0) return;
  }
  if (warp < kMathWarps && cute::elect_one_sync()) set_up_barriers<T>(args, warp);
  __syncwarp();
  cute::cluster_sync();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp < kMathWarps) {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    compute_items<T>(args, warp);
  } else if (warp < kMathWarps + kUpconvertingWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kUpconvertingRegisters>();
    PassMaker<T> maker;
    for_each_item<T>([&](const Item& item) { maker.run(args, item); });
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kFeedRegisters>();
    if (warp % 4 == 0) {
      schedule_and_load_codes<T>(args);
    } else if (warp % 4 == 1) {
      load_tokens<T>(args);
    } else if (warp % 4 == 2) {
      if constexpr (T::kStaged) store_staged_tiles<T>(args);
    }
  }
  __syncwarp();
  cute::cluster_sync();  // the other CTA may still arrive on this one's barriers
}

}  // namespace fp8blk::sm90::mxfp4::prefill
