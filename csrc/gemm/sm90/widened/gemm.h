// The host's side of the sm90 kernel for MXFP8 (kernel.cuh). The functions work on the current device, and
// take a product that serves() accepts, with m, n, k and batches at least 1.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/widened_plan.h"

namespace fp8blk::sm90::widened {

// The length of a widened row.
constexpr int64_t widened_columns(int k) { return round_up(int64_t{k}, 16); }

// What a pass writes for the kernel.
struct WideOperand {
  View values;
  uint32_t* counters = nullptr;  // only if the plan streams the tokens: one more than there are sections

  // Both count pieces.
  FP8BLK_HOST_DEVICE uint32_t* drawn() const { return counters; }
  FP8BLK_HOST_DEVICE uint32_t* made(int section) const { return counters + 1 + section; }
};

// Writes code x scale of the product's tokens as bf16, into aligned rows. Tokens that are floats are
// quantized on the way.
void launch_widen_tokens(const GemmParams& params, const View& tokens, cudaStream_t stream);

// The same for the head of a stream alone. Also clears the counters.
void launch_widen_head(const GemmParams& params, const WideOperand& tokens, const TokenStream& order,
                       cudaStream_t stream);

// The same for the weights, under a plan whose variant has wide weights.
void launch_widen_weights(const GemmParams& params, const View& weights, cudaStream_t stream);

// Whether the kernel can read these weight scales, which it does four at a time.
inline bool has_scale_words(const View& scales) {
  const bool packed = scales.element == Element::kPackedExponents;
  return packed ||
         (scales.column_stride == 1 &&
          (reinterpret_cast<uintptr_t>(scales.data) | scales.row_stride | scales.batch_stride) % 4 == 0);
}

// `wide` is what the variant's pass wrote, if it has one.
void launch_gemm(const GemmParams& params, const WideOperand& wide, const Plan& plan, int device,
                 cudaStream_t stream);

}  // namespace fp8blk::sm90::widened
