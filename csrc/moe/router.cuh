// A tile of a router's logits. The product is small and bound by latency, so its operands go straight from
// global memory into the registers of mma.sync, and a CTA's warps share K in steps of 32 values. Tiles of all
// sizes sum in the same order.
#pragma once

#include "common/elements.cuh"
#include "common/global_memory.cuh"
#include "common/launch.cuh"
#include "moe/route.h"

namespace fp8blk {

constexpr int kRouterWarps = 8, kRouterThreads = 32 * kRouterWarps;

__device__ __forceinline__ void store_logit(const RouterParams& params, int token, int expert, float sum) {
  if (params.bias.data != nullptr) sum += load_float(params.bias.at(0, 0, expert), params.bias.element);
  store_float(params.logits.at(0, token, expert), params.logits.element, sum);
}

// In fragments of 16 tokens by 8 experts. A warp loads kSteps steps before it multiplies.
template <int kDown, int kAcross, int kSteps>
struct RouterTile {
  static constexpr int kTokens = 16 * kDown, kExperts = 8 * kAcross;

  static int64_t count(const RouterParams& params) {
    return ceil_div(int64_t{params.tokens}, kTokens) * ceil_div(params.experts, kExperts);
  }

  // The whole CTA calls, before its wait.
  template <Element kElement>
  static __device__ __forceinline__ void compute(const RouterParams& params, unsigned index) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row_bytes = 2 * params.columns;
    const unsigned across = ceil_div(params.experts, kExperts);
    const int top = index / across * kTokens, left = index % across * kExperts;
    // Any order of K will do that both operands share, so a lane takes 8 neighbours of its fragment's row.
    const int first_byte = 64 * warp + 16 * (lane % 4);
    const auto token = [&](int i) { return top + 8 * i + lane / 4; };
    const auto expert = [&](int i) { return left + 8 * i + lane / 4; };
    if (top == 0) {
      for (int row = left + warp; row < min(left + kExperts, params.experts); row += kRouterWarps) {
        for (int byte = 128 * lane; byte < row_bytes; byte += 128 * 32)
          prefetch_to_l2(params.weight.row(0, row) + byte);
      }
    }
    wait_for_previous_kernel();

    float sums[kDown][kAcross][4] = {};
#pragma unroll 1
    for (int start = 0; start < row_bytes; start += kSteps * kStepBytes) {
      uint4 tokens[kSteps][2 * kDown], weights[kSteps][kAcross];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int byte = start + step * kStepBytes + first_byte;
        const auto load = [&](const View& matrix, int row, int rows) {
          return byte < row_bytes && row < rows
                     ? __ldcg(reinterpret_cast<const uint4*>(matrix.row(0, row) + byte))
                     : uint4{};
        };
#pragma unroll
        for (int i = 0; i < kAcross; ++i) weights[step][i] = load(params.weight, expert(i), params.experts);
#pragma unroll
        for (int i = 0; i < 2 * kDown; ++i) tokens[step][i] = load(params.x, token(i), params.tokens);
      }
#pragma unroll
      for (int i = 0; i < kSteps * kDown * kAcross; ++i) {
        const int step = i / (kDown * kAcross), down = i / kAcross % kDown;
        const uint4 upper = tokens[step][2 * down], lower = tokens[step][2 * down + 1],
                    w = weights[step][i % kAcross];
        multiply<kElement>(sums[down][i % kAcross], {upper.x, lower.x, upper.y, lower.y}, {w.x, w.y});
        multiply<kElement>(sums[down][i % kAcross], {upper.z, lower.z, upper.w, lower.w}, {w.z, w.w});
      }
    }
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      if (down > 0) __syncthreads();
      add_and_store(params, sums[down], top + 16 * down, left);
    }
  }

 private:
  static constexpr int kStepBytes = 64 * kRouterWarps;

  template <Element kElement>
  static __device__ __forceinline__ void multiply(float (&sum)[4], uint4 a, uint2 b) {
#define FP8BLK_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (kElement == Element::kBFloat16) {
      FP8BLK_MMA("bf16");
    } else {
      FP8BLK_MMA("f16");
    }
#undef FP8BLK_MMA
  }

  // Adds up the warps' shares of 16 tokens.
  static __device__ __forceinline__ void add_and_store(const RouterParams& params,
                                                       const float (&sums)[kAcross][4], int top, int left) {
    __shared__ __align__(16) float shares[kRouterWarps][kAcross * 128];
#pragma unroll
    for (int i = 0; i < kAcross; ++i) {
      reinterpret_cast<float4*>(shares[threadIdx.x / 32])[32 * i + threadIdx.x % 32] = {
          sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    }
    __syncthreads();
    for (int place = threadIdx.x; place < kAcross * 128; place += kRouterThreads) {
      const int lane = place / 4 % 32, token = top + lane / 4 + place % 4 / 2 * 8,
                expert = left + place / 128 * 8 + lane % 4 * 2 + place % 2;
      if (token >= params.tokens || expert >= params.experts) continue;
      float logit = 0;
#pragma unroll
      for (int warp = 0; warp < kRouterWarps; ++warp) logit += shares[warp][place];
      store_logit(params, token, expert, logit);
    }
  }
};

using SmallRouterTile = RouterTile<1, 1, 8>;

}  // namespace fp8blk
