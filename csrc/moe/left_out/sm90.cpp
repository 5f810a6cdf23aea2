// Stands for csrc/moe/sm90/ in a build without it. Call::stream refuses such a GPU before this is reached.
#include <stdexcept>

#include "moe/fused_experts.h"

void fp8blk::sm90::fused::launch_experts(const Params&, int, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}
