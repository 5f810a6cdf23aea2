// Stands for csrc/sm90/mxfp4_gemm/ in a build without it. Call::stream refuses such a GPU before these are
// reached.
#include <stdexcept>

#include "sm90/mxfp4_gemm/decode/gemm.h"
#include "sm90/mxfp4_gemm/prefill/gemm.h"
#include "sm90/mxfp4_gemm/prefill_moe/moe.h"

namespace fp8blk::sm90::mxfp4 {

void launch_product(const GemmParams&, const Tokens&, const Exchange&, const Plan&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void launch_experts(const ExpertsParams&, const ExpertsPlan&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void decode::launch_product(const GemmParams&, Tokens, const Plan&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void prefill::launch_make_records(const GemmParams&, const Preparation&, bool, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void prefill::launch_upconvert(const GemmParams&, const Preparation&, const View&, const View&,
                               cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void prefill::launch_list_row_tiles(const GemmParams&, const RowTiles&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void prefill::launch_product(const GemmParams&, const Plan&, const Preparation&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

void prefill_moe::launch_experts(const Params&, const Plan&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}

}  // namespace fp8blk::sm90::mxfp4
