#include "sm100/gemm.h"

#include "common/cuda_error.h"
#include "common/per_device.h"
#include "sm100/launch_variant.h"

namespace fp8blk::sm100 {
namespace {

int sms_of(int device) {
  static PerDevice<int> counts;
  return counts.get(device, [&] {
    int count = 0;
    check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device),
               "counting the GPU's SMs");
    return count;
  });
}

}  // namespace

void launch_gemm(const GemmParams& params, const Request& request, const Allocate& allocate, int device,
                 cudaStream_t stream) {
  const Plan plan = choose_plan(request, sms_of(device));
  with_variant(plan.variant, [&]<Variant kVariant>() {
    launch_variant<kVariant>(params, plan, request.expected_m, allocate, device, stream);
  });
}

std::string describe_gemm(const Request& request, int device) {
  return describe(choose_plan(request, sms_of(device)));
}

}  // namespace fp8blk::sm100
