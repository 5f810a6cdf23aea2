// Stands for the kernels of csrc/sm90/ in a build without them. Call::stream refuses such a GPU before these
// are reached.
#include <stdexcept>

#include "sm90/cutlass_gemm/gemm.h"
#include "sm90/few_tokens_moe/few_tokens_moe.h"
#include "sm90/fp8_gemm/gemm.h"
#include "sm90/fused_moe/fused_moe.h"
#include "sm90/mxfp8_gemm/gemm.h"

namespace fp8blk::sm90 {
namespace {

[[noreturn]] void refuse() { throw std::logic_error("this build has no sm90 kernels"); }

}  // namespace

void fp8::launch_gemm(const GemmParams&, const Plan&, cudaStream_t, bool) { refuse(); }
void fp8::launch_token_stream(const View&, const GemmParams&, const Plan&, cudaStream_t) { refuse(); }

void mxfp8::launch_upconvert_tokens(const GemmParams&, const View&, cudaStream_t) { refuse(); }
void mxfp8::launch_upconvert_weights(const GemmParams&, const View&, cudaStream_t) { refuse(); }
void mxfp8::launch_upconvert_head(const GemmParams&, const Bf16Operand&, const TokenStream&, cudaStream_t) {
  refuse();
}
void mxfp8::launch_gemm(const GemmParams&, const Bf16Operand&, const Plan&, cudaStream_t) { refuse(); }

void few_tokens_moe::launch_experts(const Params&, cudaStream_t) { refuse(); }
void fused_moe::launch_experts(const Params&, cudaStream_t) { refuse(); }

void stock::launch_gemm(const GemmParams&, const Capacity&, int, cudaStream_t) { refuse(); }

}  // namespace fp8blk::sm90
