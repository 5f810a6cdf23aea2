// The quantizer warps, in the variants that have them: turn the tokens that TMA brought into a stage into
// codes and scales, in place.
#pragma once

#include "quantize/encode_short.cuh"
#include "sm90/fp8_gemm/shared_memory.cuh"

namespace fp8blk::sm90::fp8 {

// Quantizes kPasses x 4 rows of a K block, eight lanes to a row. Codes overwrite other rows' values, so all
// who work on the block `meet` in between.
template <class T, Element kElement, int kPasses, class Meet>
__device__ __forceinline__ void quantize_rows(char* tokens, float* scales, unsigned first_row,
                                              ScaleFormat format, Meet meet) {
  constexpr int kLanes = 8 / T::kParts;  // of a group
  const unsigned chunk = lane_index() % 8, own_row = first_row + lane_index() / 8;
  RawStrip<kElement> raw[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass)
    raw[pass].load_aligned(tokens + ((4 * pass + own_row) * kBlockK + chunk * kStrip) * 2);
  meet();
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const QuantizedStrip strip = quantize_short_strip<kElement, kLanes * kStrip>(raw[pass], format);
    const unsigned row = 4 * pass + own_row;
    // The 128-byte swizzle, as TMA writes codes.
    *reinterpret_cast<uint4*>(tokens + row * kBlockK + (chunk ^ row % 8) * 16) = strip.codes;
    if (chunk % kLanes == 0) scales[chunk / kLanes * T::kTokens + row] = strip.scale;
  }
}

template <class T, Element kElement>
__device__ __forceinline__ void quantize_block(const Arguments& args, char* tokens, float* scales, int warp) {
  const ScaleFormat format = args.params.scale_format;
  const auto alone = [] { __syncwarp(); };
  if (args.plan.quantizers_share_blocks) {
    quantize_rows<T, kElement, 1>(tokens, scales, 4 * warp, format, [] { sync_quantizer_warps(); });
  } else if (args.params.shape.m <= 4) {
    quantize_rows<T, kElement, 1>(tokens, scales, 0, format, alone);
  } else if (args.params.shape.m <= 8) {
    quantize_rows<T, kElement, 2>(tokens, scales, 0, format, alone);
  } else {
    quantize_rows<T, kElement, 4>(tokens, scales, 0, format, alone);
  }
  cutlass::arch::fence_view_async_shared();
}

// Each stage always goes to the same warp, or to all. Stages do not fill in order, so a warp that skipped a
// lap of one could mistake its phase.
template <class T>
__device__ __forceinline__ void quantize_tokens(const Arguments& args, const ClusterRole& role, int warp) {
  static_assert(T::kTokens == 4 * T::kQuantizerWarps);
  const Shared<T> shared{args.layout};
  Control& control = control_block();
  meet_cta<T>(args), meet_cluster(args);
  Cursor stage;
  for_each_tile(control, [&](const Tile&, Cursor) {
#pragma unroll 1
    for (int block = role.blocks.begin; block < role.blocks.end; ++block, stage.advance(args.plan.stages)) {
      if (!args.plan.quantizers_share_blocks && unsigned(stage.index) % T::kQuantizerWarps != warp) continue;
      char* tokens = shared.tokens(stage.index);
      float* scales = shared.made_scales(stage.index);
      stage.wait_full(control.tokens_full);
      if (args.params.a.element == Element::kBFloat16) {
        quantize_block<T, Element::kBFloat16>(args, tokens, scales, warp);
      } else {
        quantize_block<T, Element::kFloat16>(args, tokens, scales, warp);
      }
      warp_arrive(control.stage_full[stage.index]);
    }
  });
}

}  // namespace fp8blk::sm90::fp8
