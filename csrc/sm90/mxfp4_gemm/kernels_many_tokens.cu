#include "sm90/mxfp4_gemm/kernel.cuh"

void fp8blk::sm90::mxfp4::launch_for_many_tokens(const Arguments& args, const Plan& plan,
                                                 cudaStream_t stream) {
  launch_variant<kWide128>(args, plan, stream);
}
