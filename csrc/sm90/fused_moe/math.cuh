// The fused experts' math warps. Their arithmetic is that of the GEMM and of swiglu_quantize, bit for bit.
#pragma once

#include "quantize/activation.cuh"
#include "quantize/encode.cuh"
#include "sm90/common/wgmma.cuh"
#include "sm90/fused_moe/shared_memory.cuh"

namespace fp8blk::sm90::fused_moe {

__device__ __forceinline__ void meet_math_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * kMathWarps) : "memory");
}

// Weights fill wgmma's 64-row side, and a warpgroup takes a slab of each half. Leaves the rounded tile in
// shared memory, a row for each token.
template <int kTokens>
__device__ __forceinline__ void multiply_and_stage(const Arguments& args, int blocks, int warp,
                                                   Cursor& stage) {
  constexpr int kValues = kTokens / 2, kUnit = 16;  // wgmma's addresses count these bytes
  Header& shared = header();
  const int lane = lane_index();
  const uint32_t first_codes = (cute::cast_smem_ptr_to_uint(stage_codes(args, 0)) & 0x3FFFF) / kUnit;
  float sum[2][kValues] = {}, partial[2][kValues];
#pragma unroll 1
  for (int block = 0; block < blocks; ++block, stage.advance(kStages)) {
    const uint32_t codes = first_codes + stage.index * (args.stage_bytes / kUnit);
    const uint32_t slab = codes + warp / 4 * (kSlabRows * kBlockK / kUnit),
                   tokens = codes + 2 * kHalfBytes / kUnit;
    stage.wait_full(shared.stage_full);
    cutlass::arch::fence_view_async_shared();  // cp.async wrote the tokens
    pin(partial[0]), pin(partial[1]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 2 * kBlockK / 32; ++i) {
      const int half = i % 2, along_k = i / 2 * 32 / kUnit;
      wgmma<kTokens>(partial[half], slab + half * kHalfBytes / kUnit + along_k, tokens + along_k,
                     along_k > 0);
    }
    cute::warpgroup_commit_batch();

    const StageScales& scales = shared.scales[stage.index];
    const float weight_scales[] = {scales.weights[0], scales.weights[1]};
    float2 token_scales[kTokens / 8];
    uint32_t loaded = __float_as_uint(weight_scales[0]) | __float_as_uint(weight_scales[1]);
#pragma unroll
    for (int f = 0; f < kTokens / 8; ++f) {
      token_scales[f] = reinterpret_cast<const float2*>(scales.tokens)[4 * f + lane % 4];
      loaded |= __float_as_uint(token_scales[f].x) | __float_as_uint(token_scales[f].y);
    }
    cute::warpgroup_wait<0>();
    pin(partial[0]), pin(partial[1]);
    warp_arrive_after(loaded, shared.stage_free[stage.index]);
#pragma unroll
    for (int i = 0; i < 2 * kValues; ++i) {
      const int half = i / kValues, value = i % kValues;
      const float2 pair = token_scales[value / 4];
      sum[half][value] = __fmaf_rn(__fmul_rn(weight_scales[half], value % 2 ? pair.y : pair.x),
                                   partial[half][value], sum[half][value]);
    }
  }

  char* to = staged_tile(args) + lane % 8 * kStagedPitch +
             2 * (lane / 16 * kHalfRows + warp * 16 + lane / 8 % 2 * 8);
  meet_math_warps();  // the tile before has left
#pragma unroll
  for (int f = 0; f < kTokens / 8; ++f) {
    const auto pair = [&](int half, int i) {
      return pack_pair(sum[half][4 * f + i], sum[half][4 * f + i + 1], args.products.element);
    };
    cute::SM90_U16x8_STSM_T::copy(pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2),
                                  *reinterpret_cast<cute::uint128_t*>(to + f * 8 * kStagedPitch));
  }
  meet_math_warps();
}

// A staged row of gate and up makes one group of the second product's tokens.
template <Element kElement>
__device__ __forceinline__ void store_activations(const Arguments& args, const Item& item, int warp) {
  constexpr int kLanes = kBlockK / kStrip, kRowsInWarp = 32 / kLanes;
  const Phase& down = args.phases[kDown];
  const int strip = lane_index() % kLanes;
  int stored = 0;
#pragma unroll 1
  for (int top = warp * kRowsInWarp; top < item.rows; top += kMathWarps * kRowsInWarp) {
    const int row = top + lane_index() / kLanes;
    const unsigned slot = item.slots[min(row, item.rows - 1)];
    const char* from = staged_tile(args) + row * kStagedPitch + 2 * strip * kStrip;
    RawStrip<kElement> raw;
    Strip gate, up;
    raw.load_aligned(from), raw.to_floats(gate);
    raw.load_aligned(from + 2 * kHalfRows), raw.to_floats(up);
    if (const View& weights = args.routing_weights; weights.data != nullptr) {
      const float factor = load_float(weights.at(0, slot / args.top_k, slot % args.top_k), weights.element);
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] *= factor, up[i] *= factor;
    }
    if (args.activation == Activation::kSilu) {
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] = activate<Activation::kSilu>(gate[i]) * up[i];
    } else {
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] = activate<Activation::kGelu>(gate[i]) * up[i];
    }
    const QuantizedStrip quantized =
        quantize_strip</*kTinyScales=*/false>(gate, kLanes, kDefaultEps, ScaleFormat::kFloat32);
    if (row < item.rows) {
      reinterpret_cast<uint4*>(down.codes.row(0, slot))[item.tile * kLanes + strip] = quantized.codes;
      if (strip == 0) reinterpret_cast<float*>(down.scales.row(0, slot))[item.tile] = quantized.scale;
    }
    stored += min(item.rows - top, kRowsInWarp);
  }
  __syncwarp();
  if (stored > 0 && lane_index() == 0) {
    asm volatile(
        "red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&args.agenda->slot_group(item.slot_group).activated),
        "r"(stored)
        : "memory");
  }
}

__device__ __forceinline__ void store_products(const Arguments& args, const Item& item, int warp) {
  const int column = item.tile * 2 * kHalfRows + 8 * lane_index();
  if (column >= args.phases[kDown].n) return;
#pragma unroll 2
  for (int row = warp; row < item.rows; row += kMathWarps) {
    *reinterpret_cast<uint4*>(args.products.row(0, item.slots[row]) + 2 * column) =
        reinterpret_cast<const uint4*>(staged_tile(args) + row * kStagedPitch)[lane_index()];
  }
}

__device__ __forceinline__ void compute_items(const Arguments& args, int warp) {
  Cursor stage;
  for_each_item([&](const Item& item) {
    // The shuffles show the compiler that the branches around wgmma are uniform.
    const int rows = __shfl_sync(~0u, item.rows, 0), phase = __shfl_sync(~0u, item.phase, 0);
    const int blocks = args.phases[phase].blocks;
    if (rows <= 8) {
      multiply_and_stage<8>(args, blocks, warp, stage);
    } else if (rows <= 16) {
      multiply_and_stage<16>(args, blocks, warp, stage);
    } else if (rows <= 32) {
      multiply_and_stage<32>(args, blocks, warp, stage);
    } else {
      multiply_and_stage<kMaxGroupSlots>(args, blocks, warp, stage);
    }
    if (phase == kDown) {
      store_products(args, item, warp);
    } else if (args.products.element == Element::kBFloat16) {
      store_activations<Element::kBFloat16>(args, item, warp);
    } else {
      store_activations<Element::kFloat16>(args, item, warp);
    }
  });
}

}  // namespace fp8blk::sm90::fused_moe
