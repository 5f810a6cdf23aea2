// Stands for csrc/sm90/weight_gradient/ in a build without it.
#include <stdexcept>

#include "sm90/weight_gradient/schedule.h"

void fp8blk::sm90::weight_gradient::launch_product(const Params&, const Schedule&, cudaStream_t) {
  throw std::logic_error("this build has no sm90 kernels");
}
