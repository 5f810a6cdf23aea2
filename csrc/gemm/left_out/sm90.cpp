// Stands for csrc/gemm/sm90/ in a build without it. Call::stream refuses such a GPU before these are reached.
#include <stdexcept>

#include "gemm/sm90/cutlass_gemm.h"
#include "gemm/sm90/gemm.h"

namespace fp8blk::sm90 {
namespace {

[[noreturn]] void refuse() { throw std::logic_error("this build has no sm90 kernels"); }

}  // namespace

const Capacity& capacity_of(int) { refuse(); }

void launch_gemm(const GemmParams&, const Plan&, int, cudaStream_t) { refuse(); }

void launch_token_stream(const View&, const GemmParams&, const Plan&, int, cudaStream_t) { refuse(); }

void launch_cutlass_gemm(const CutlassGemmParams&, cudaStream_t) { refuse(); }

}  // namespace fp8blk::sm90
