// The quantizer warps, in the variants that have them: turn the tokens that TMA brought into a stage into
// codes and scales, in place.
#pragma once

#include "gemm/sm90/shared_memory.cuh"
#include "quantize/encode_short.cuh"

namespace fp8blk::sm90 {

// Quantizes the first kPasses x 4 rows of a K block, eight lanes to a row.
template <Element kElement, int kPasses>
__device__ __forceinline__ void quantize_rows(char* tokens, float* scales, ScaleFormat format) {
  const unsigned chunk = lane_index() % 8, row_in_pass = lane_index() / 8;
  RawStrip<kElement> raw[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    raw[pass].load_aligned(tokens + ((4 * pass + row_in_pass) * kBlockK + chunk * kStrip) * 2);
  }
  __syncwarp();
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const QuantizedStrip strip = quantize_short_strip(raw[pass], format);
    const unsigned row = 4 * pass + row_in_pass;
    // The 128-byte swizzle, as TMA writes codes.
    *reinterpret_cast<uint4*>(tokens + row * kBlockK + (chunk ^ row % 8) * 16) = strip.codes;
    if (chunk == 0) scales[row] = strip.scale;
  }
}

template <Element kElement>
__device__ __forceinline__ void quantize_block(char* tokens, float* scales, int rows, ScaleFormat format) {
  if (rows <= 4) {
    quantize_rows<kElement, 1>(tokens, scales, format);
  } else if (rows <= 8) {
    quantize_rows<kElement, 2>(tokens, scales, format);
  } else {
    quantize_rows<kElement, 4>(tokens, scales, format);
  }
  cutlass::arch::fence_view_async_shared();
}

// Each stage always goes to the same warp. Stages do not fill in order, so a warp that skipped a lap of one
// could mistake its phase.
template <class T>
__device__ __forceinline__ void quantize_tokens(const Arguments& args, const ClusterRole& role, int warp) {
  static_assert(T::kTokens == 16);
  const Shared<T> shared{args.layout};
  Control& control = control_block();
  const GemmParams& params = args.params;
  meet_cta<T>(args), meet_cluster(args);
  Cursor stage;
  for_each_tile(control, [&](const Tile&, Cursor) {
#pragma unroll 1
    for (int block = role.blocks.begin; block < role.blocks.end; ++block, stage.advance(args.plan.stages)) {
      if (unsigned(stage.index) % T::kQuantizerWarps != warp) continue;
      char* tokens = shared.tokens(stage.index);
      float* scales = shared.made_scales(stage.index);
      stage.wait_full(control.tokens_full);
      if (params.a.element == Element::kBFloat16) {
        quantize_block<Element::kBFloat16>(tokens, scales, params.shape.m, params.scale_format);
      } else {
        quantize_block<Element::kFloat16>(tokens, scales, params.shape.m, params.scale_format);
      }
      warp_arrive(control.stage_full[stage.index]);
    }
  });
}

}  // namespace fp8blk::sm90
