// The kernels that write scales and no codes.
#include "common/launch.cuh"
#include "quantize/encode.cuh"
#include "quantize/quantize.h"

namespace fp8blk {
namespace {

FP8BLK_HOST_DEVICE int64_t columns_written(const BlockShape& shape, const View& to) {
  return round_up(shape.columns, to.element == Element::kPackedExponents ? 4 : 1);
}

__global__ void convert_scales(const BlockShape shape, const View from, const View to, int* inexact) {
  wait_for_previous_kernel();
  for_each_element(shape.batches, shape.rows, columns_written(shape, to),
                   [&](int64_t batch, int64_t row, int64_t group) {
                     float scale = 0;
                     if (group < shape.columns) {
                       scale = load_float(from.row(batch, row) + from.scale_offset(group), from.element);
                       if (to.element != Element::kFloat32 && !isnan(scale)) {
                         const float power = round_up_to_power_of_two(fabsf(scale));
                         if (inexact != nullptr && (power != scale || isinf(scale))) *inexact = 1;
                         scale = power;
                       }
                     }
                     store_scale(to.row(batch, row) + to.scale_offset(group), to.element, scale);
                   });
}

__global__ void scales_of_zeros(const QuantizeParams params) {
  const BlockShape& shape = params.shape;
  const View& to = params.scales;
  wait_for_previous_kernel();
  for_each_element(shape.batches, shape.rows, columns_written(shape, to),
                   [&](int64_t batch, int64_t row, int64_t group) {
                     const float scale = group < shape.columns ? scale_for(0, params.eps, params.format) : 0;
                     store_scale(to.row(batch, row) + to.scale_offset(group), to.element, scale);
                   });
}

}  // namespace

void launch_scales_of_zeros(const QuantizeParams& params, cudaStream_t stream) {
  const BlockShape& shape = params.shape;
  launch(scales_of_zeros,
         shape_for_elements(shape.batches * shape.rows * columns_written(shape, params.scales)), stream,
         params);
}

void launch_convert_scales(const BlockShape& shape, const View& from, const View& to, int* inexact,
                           cudaStream_t stream) {
  launch(convert_scales, shape_for_elements(shape.batches * shape.rows * columns_written(shape, to)), stream,
         shape, from, to, inexact);
}

}  // namespace fp8blk
