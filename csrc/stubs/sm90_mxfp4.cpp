// Stands for csrc/sm90/mxfp4_gemm/ in a build without it. Call::stream refuses such a GPU before these are
// reached.
#include <stdexcept>

#include "sm90/mxfp4_gemm/gemm.h"

namespace fp8blk::sm90::mxfp4 {

void launch_product(const GemmParams&, const Tokens&, const Exchange&, const Plan&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void launch_experts(const ExpertsParams&, const ExpertsPlan&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

}  // namespace fp8blk::sm90::mxfp4
