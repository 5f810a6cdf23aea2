// The general sm90 kernel for MXFP4 weights. The weights are wgmma's 64-row side, and are upconverted to e4m3
// in registers. Persistent CTAs work through items: the tiles of one product, or those of both products of a
// layer of experts, between which the stream of weights then never pauses.
//
//   warp            does                                                       file
//   scheduling      finds an item once the last one's loads are out,           schedule.cuh
//                   and loads its weights
//   token           loads or gathers the tokens, and their scales              load_tokens.cuh
//   exponent (2)    compare the exponents with each weight's reference         load_exponents.cuh
//   math (8 or 16)  upconvert, multiply and promote                            mainloop.cuh
//                   add the parts of a split K                                 exchange.cuh
//                   store, or activate and quantize                            epilogue.cuh, activate.cuh
//
//   buffer        is ready at                                   is free at
//   item          item_full: the scheduling warp                item_free: every other warp
//   stage         stage_full: TMA, each lane of the token warp  stage_free: the math warps
//   chunk         chunk_full: the exponent warps                chunk_free: the math warps
//   activations   Agenda::activated, in global memory
//
// A product's weights and exponents are loaded before the wait for the launch in front (prepare.cu), which
// lets this kernel start only once all earlier ones have ended.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sm90/mxfp4_gemm/activate.cuh"
#include "sm90/mxfp4_gemm/exchange.cuh"
#include "sm90/mxfp4_gemm/load_exponents.cuh"
#include "sm90/mxfp4_gemm/load_tokens.cuh"
#include "sm90/mxfp4_gemm/schedule.cuh"

namespace fp8blk::sm90::mxfp4 {

// Says whether it left a staged tile.
template <class T, int kWidth>
__device__ __forceinline__ bool compute_tile(Mainloop<T>& mainloop, const Item& item, const Phase& phase,
                                             int warp) {
  Sums<kWidth> sums[T::kSlabs] = {};
  mainloop.template run<kWidth>(sums, item, phase);
  if constexpr (kWidth <= kMostSplitTokens) {
    if (phase.splits > 1 && !exchange_sums<T, kWidth>(phase, item, sums)) return false;
  }
  if (phase.bias.data != nullptr) add_bias<T, kWidth>(phase, item, warp, sums);
  if (phase.out.element == Element::kFloat32) {
    store_floats<T, kWidth>(phase, item, warp, sums);
    return false;
  }
  stage_tile<T, kWidth>(phase.out.element, recomputed_from(warp), sums);
  return true;
}

template <class T, int kIndex = 0>
__device__ __forceinline__ bool compute_in_least_width(Mainloop<T>& mainloop, const Item& item,
                                                       const Phase& phase, int warp, int rows) {
  constexpr int kWidth = kWidths[kIndex];
  if constexpr (kWidth < T::kTokens) {
    if (rows > kWidth) return compute_in_least_width<T, kIndex + 1>(mainloop, item, phase, warp, rows);
  }
  return compute_tile<T, kWidth>(mainloop, item, phase, warp);
}

template <class T>
__device__ __forceinline__ void compute_items(const Arguments& args, int warp) {
  Mainloop<T> mainloop(warp);
  // Were this a call, ptxas would await each wgmma.
  for_each_item<T>(args, [&](const Item& item, const Phase& phase) __attribute__((always_inline)) {
    if (!compute_in_least_width<T>(mainloop, item, phase, warp, uniform(item.rows))) return;
    if constexpr (T::kServesExperts) {
      if (args.has_experts() && uniform(item.phase) == kFirst) return store_activations<T>(args, item, warp);
    }
    store_staged<T>(phase, item, warp);
  });
  if (T::kTokens > 64) cute::tma_store_wait<0>();
}

template <class T>
__global__ void __maxnreg__(T::kRegisters) mxfp4_gemm(const __grid_constant__ Arguments args) {
  constexpr bool kMovesRegisters = T::kMathRegisters > T::kRegisters;
  const int warp = uniform(threadIdx.x / 32);
  auto& shared = T::shared();
  if (warp < 3) {
    if (cute::elect_one_sync()) {
      if (warp == 0) init_all(shared.item_full, 1), init_all(shared.item_free, T::kThreads / 32 - 1);
      if (warp == 1) init_all(shared.stage_full, 1 + 32), init_all(shared.stage_free, T::kMathWarps);
      if (warp == 2) init_all(shared.chunk_full, 2), init_all(shared.chunk_free, T::kMathWarps);
      cutlass::arch::fence_barrier_init();
    }
  } else if (threadIdx.x == 96) {
    prefetch_descriptor(&args.phases[kFirst].weight_map);
    if (args.has_experts()) prefetch_descriptor(&args.phases[kSecond].weight_map);
    prefetch_descriptor(&args.phases[args.has_experts() ? kSecond : kFirst].token_map);
  } else if (threadIdx.x >= 128 && (threadIdx.x - 128) * 64 < sizeof(Arguments)) {
    // The first use of each line of the arguments misses the constant cache.
    reinterpret_cast<volatile int*>(shared.staged)[threadIdx.x] =
        reinterpret_cast<const int*>(&args)[(threadIdx.x - 128) * 16];
  }
  __syncthreads();
  if (warp >= T::kMathWarps) {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<T::kFeedRegisters>();
    if (warp > T::kMathWarps + 1) {
      load_exponents<T>(args, warp % 2);
    } else if (warp > T::kMathWarps) {
      load_tokens<T>(args);
    } else if (T::kServesExperts && args.has_experts()) {
      schedule_experts<T>(args);
    } else {
      schedule_product<T>(args);
    }
  } else {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<T::kMathRegisters>();
    wait_for_previous_kernel();
    let_next_kernel_start();
    compute_items<T>(args, warp);
  }
}

// Launches the plan's variant, which is one of these.
template <int... kIndices>
void launch_variant(const Arguments& args, const Plan& plan, cudaStream_t stream) {
  const auto launch_as = [&]<class T>(T) {
    launch(mxfp4_gemm<T>, {dim3(plan.ctas), T::kThreads, sizeof(typename T::Shared)}, stream, args);
  };
  ((plan.variant == kIndices ? launch_as(Traits<kIndices>{}) : void()), ...);
}

}  // namespace fp8blk::sm90::mxfp4
