// Stands for csrc/gemm/sm90/widened/ in a build without it. Call::stream refuses such a GPU first.
#include <stdexcept>

#include "gemm/sm90/widened/gemm.h"

namespace fp8blk::sm90::widened {

void launch_widen_tokens(const GemmParams&, const View&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void launch_widen_weights(const GemmParams&, const View&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void launch_widen_head(const GemmParams&, const WideOperand&, const TokenStream&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void launch_gemm(const GemmParams&, const WideOperand&, const Plan&, int, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

}  // namespace fp8blk::sm90::widened
