#include "sm100/gemm.h"

#include "common/context.h"
#include "sm100/launch_variant.h"

namespace fp8blk::sm100 {

void launch_gemm(const GemmParams& params, const Request& request, const Allocate& allocate,
                 cudaStream_t stream) {
  const Plan plan = choose_plan(request, capacity_of(stream).sms());
  with_variant(plan.variant, [&]<Variant kVariant>() {
    launch_variant<kVariant>(params, plan, request.expected_m, allocate, stream);
  });
}

std::string describe_gemm(const Request& request, cudaStream_t stream) {
  return describe(choose_plan(request, capacity_of(stream).sms()));
}

}  // namespace fp8blk::sm100
