#include "sm90/mxfp4_gemm/kernel.cuh"

void fp8blk::sm90::mxfp4::launch_for_few_tokens(const Arguments& args, const Plan& plan,
                                                cudaStream_t stream) {
  launch_variant<kNarrow64, kWide32, kWide64, kFine64>(args, plan, stream);
}
