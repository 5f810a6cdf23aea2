// The host's side of the sm90 kernel for MXFP8 (kernel.cuh). The functions work on the current device, and
// take a product that serves() accepts, with m, n, k and batches at least 1.
#pragma once

#include <cuda_runtime_api.h>

#include "sm90/mxfp8_gemm/plan/plan.h"

namespace fp8blk::sm90::mxfp8 {

// The length of an upconverted row.
constexpr int64_t upconverted_columns(int k) { return round_up(int64_t{k}, 16); }

// What a pass writes for the kernel.
struct Bf16Operand {
  View values;
  uint32_t* counters = nullptr;  // only if the plan streams the tokens: one more than there are sections

  // Both count pieces.
  FP8BLK_HOST_DEVICE uint32_t* drawn() const { return counters; }
  FP8BLK_HOST_DEVICE uint32_t* made(int section) const { return counters + 1 + section; }
};

// Writes code x scale of the product's tokens as bf16, into aligned rows. Tokens that are floats are
// quantized on the way.
void launch_upconvert_tokens(const GemmParams& params, const View& tokens, cudaStream_t stream);

// The same for the head of a stream alone. Also clears the counters.
void launch_upconvert_head(const GemmParams& params, const Bf16Operand& tokens, const TokenStream& order,
                           cudaStream_t stream);

// The same for the weights, under a plan whose variant has upconverted weights.
void launch_upconvert_weights(const GemmParams& params, const View& weights, cudaStream_t stream);

// Whether the kernel can read these weight scales, which it does four at a time.
inline bool has_scale_words(const View& scales) {
  const bool packed = scales.element == Element::kPackedExponents;
  return packed ||
         (scales.column_stride == 1 &&
          (reinterpret_cast<uintptr_t>(scales.data) | scales.row_stride | scales.batch_stride) % 4 == 0);
}

// `upconverted` is what the variant's pass wrote, if it has one.
void launch_gemm(const GemmParams& params, const Bf16Operand& upconverted, const Plan& plan,
                 cudaStream_t stream);

}  // namespace fp8blk::sm90::mxfp8
