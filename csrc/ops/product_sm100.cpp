#include "ops/product_sm100.h"

#include "sm100/gemm.h"

namespace fp8blk::ops {

void run_on_sm100(Call& call, const GemmParams& params, int expected_m, const Options& options) {
  const sm100::Request request{params.shape, expected_m, sm100::scales_are_exponents(params),
                               options.batch_invariant, options.num_sms};
  // torch's allocators align to 256 bytes or more.
  const auto allocate = [&](int64_t bytes) { return call.temporary(1, bytes, Element::kE4M3).data; };
  sm100::launch_gemm(params, request, allocate, call.stream());
}

std::string describe_on_sm100(Call& call, const GemmShape& shape, const Options& options) {
  const bool is_mxfp8 = shape.block_n == 1 && shape.block_k == 32;
  return sm100::describe_gemm({shape, shape.m, is_mxfp8, options.batch_invariant, options.num_sms},
                              call.stream());
}

}  // namespace fp8blk::ops
