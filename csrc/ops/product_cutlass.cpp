#include "ops/product_cutlass.h"

#include "quantize/quantize.h"
#include "sm90/cutlass_gemm/gemm.h"

namespace fp8blk::ops {

void run_cutlass(Call& call, GemmParams params, const Options& options) {
  const GemmShape& shape = params.shape;
  const auto widen = [&](View& scales, int rows) {
    if (scales.element == Element::kFloat32) return;
    const View copy = call.temporary_scales(rows, shape.k_blocks());
    launch_convert_scales({1, rows, shape.k_blocks()}, scales, copy, nullptr, call.stream());
    scales = copy;
  };
  widen(params.a_scales, shape.m);
  widen(params.w_scales, ceil_div(shape.n, shape.block_n));
  sm90::stock::launch_gemm(params, call.capacity(), call.sms(options), call.stream());
}

}  // namespace fp8blk::ops
