#include "common/elements.cuh"
#include "common/launch.cuh"
#include "gemm/add_bias.h"

namespace fp8blk {
namespace {

__global__ void add_bias(int64_t rows, int64_t columns, const View sums, const View bias, const View out) {
  wait_for_previous_kernel();
  for_each_element(1, rows, columns, [&](int64_t, int64_t row, int64_t column) {
    float value = sums.data != nullptr ? load_float(sums.at(0, row, column), sums.element) : 0;
    if (bias.data != nullptr) value += load_float(bias.at(0, 0, column), bias.element);
    store_float(out.at(0, row, column), out.element, value);
  });
}

}  // namespace

void launch_add_bias(int64_t rows, int64_t columns, const View& sums, const View& bias, const View& out,
                     cudaStream_t stream) {
  launch(add_bias, shape_for_elements(rows * columns), stream, rows, columns, sums, bias, out);
}

}  // namespace fp8blk
