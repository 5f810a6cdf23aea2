#include "ops/product_row_scales.h"

#include "quantize/quantize.h"
#include "sm90/weight_gradient/schedule.h"

namespace fp8blk::ops {

bool suits_weight_gradient_kernel(const GemmParams& params) {
  // Enough tiles for every SM, and enough work to pay for copying the scales.
  constexpr int64_t kLeastSide = 512, kLeastResults = 1 << 22, kLeastK = 2048;
  const GemmShape& shape = params.shape;
  return shape.block_n == 1 && shape.block_k == kBlockK && shape.routing == Routing::kDense &&
         shape.batches == 1 && !shape.swiglu && !shape.scales_columns() &&
         least(shape.m, shape.n) >= kLeastSide && int64_t{shape.m} * shape.n >= kLeastResults &&
         shape.k >= kLeastK && shape.k % kBlockK == 0 && params.bias.data == nullptr &&
         params.out.has_aligned_rows(bytes_of(params.out.element));
}

void run_weight_gradient_kernel(Call& call, const GemmParams& params, const Options& options) {
  const GemmShape& shape = params.shape;
  const int blocks = shape.k_blocks();
  const auto in_blocks = [](View codes) { return codes.batch_stride = kBlockK, codes; };
  const auto by_block = [&](View scales, int rows) {
    const auto transposed = [](const View& v) { return View{v.data, 0, v.column_stride, v.row_stride}; };
    if (scales.element == Element::kFloat32 && transposed(scales).has_aligned_rows(4) &&
        scales.column_stride >= 4 * int64_t{rows})
      return transposed(scales);
    const View copy = call.temporary_scales(rows, blocks);
    launch_convert_scales({1, rows, blocks}, scales, copy, nullptr, call.stream());
    return transposed(copy);
  };
  namespace kernel = sm90::weight_gradient;
  const kernel::Params product{shape.m,
                               shape.n,
                               blocks,
                               1,
                               in_blocks(params.a),
                               in_blocks(params.w),
                               by_block(params.a_scales, shape.m),
                               by_block(params.w_scales, shape.n),
                               params.out,
                               {}};
  // Unsplit, it has the bits of the kernel that smaller products take.
  const kernel::Schedule schedule(product, call.sms(options), call.capacity().clusters[2],
                                  /*may_split=*/false);
  kernel::launch_product(product, schedule, call.stream());
}

}  // namespace fp8blk::ops
