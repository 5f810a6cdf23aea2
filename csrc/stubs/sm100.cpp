// Stands for csrc/sm100/ in a build without it. Call::stream refuses such a GPU before these are
// reached.
#include <stdexcept>

#include "sm100/gemm.h"

namespace fp8blk::sm100 {
namespace {

[[noreturn]] void refuse() { throw std::logic_error("this build has no sm100 kernels"); }

}  // namespace

void launch_gemm(const GemmParams&, const Request&, const Allocate&, cudaStream_t) { refuse(); }

std::string describe_gemm(const Request&, cudaStream_t) { refuse(); }

}  // namespace fp8blk::sm100
