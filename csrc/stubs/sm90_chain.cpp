// Stands for csrc/sm90/chain/ in a build without it.
#include <stdexcept>

#include "sm90/chain/launch.h"

void fp8blk::sm90::chain::launch_chain(const Params&, const Plan&, char*, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}
