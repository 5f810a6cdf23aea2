#include "common/elements.cuh"
#include "common/launch.cuh"
#include "gemm/add_bias.h"

namespace fp8blk {
namespace {

__global__ void add_bias(int64_t batches, int64_t rows, int64_t columns, const View sums, const View bias,
                         const View out) {
  wait_for_previous_kernel();
  for_each_element(batches, rows, columns, [&](int64_t batch, int64_t row, int64_t column) {
    float value = sums.data != nullptr ? load_float(sums.at(batch, row, column), sums.element) : 0;
    if (bias.data != nullptr) value += load_float(bias.at(batch, 0, column), bias.element);
    store_float(out.at(batch, row, column), out.element, value);
  });
}

}  // namespace

void launch_add_bias(int64_t batches, int64_t rows, int64_t columns, const View& sums, const View& bias,
                     const View& out, cudaStream_t stream) {
  launch(add_bias, shape_for_elements(batches * rows * columns), stream, batches, rows, columns, sums, bias,
         out);
}

}  // namespace fp8blk
