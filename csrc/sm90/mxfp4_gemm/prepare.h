// The launches before the general and the decode kernel (prepare.cu).
#pragma once

#include "sm90/mxfp4_gemm/gemm.h"

namespace fp8blk::sm90::mxfp4 {

// K's blocks, cut into pieces that are multiplied side by side.
struct Pieces {
  int count = 0;
  int least_blocks = 0, longer = 0;  // the first pieces have one more block

  constexpr int first_block(int piece) const { return piece * least_blocks + least(piece, longer); }
  constexpr int blocks(int piece) const { return least_blocks + (piece < longer); }
};

// These two also mark the exchange as empty. The kernel behind the first may read what earlier kernels wrote
// before its own wait. If it has `pieces`, it finds their first weights and the exponents in L2.
void launch_prepare_tokens(const GemmParams& params, const Tokens& tokens, const Exchange& exchange,
                           const Pieces& pieces, cudaStream_t stream);
void launch_prepare_experts(const ExpertsParams& params, const ExpertsPlan& plan, cudaStream_t stream);

}  // namespace fp8blk::sm90::mxfp4
