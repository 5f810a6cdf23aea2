#include <cuda_fp8.h>

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "quantize/quantize.h"

namespace fp8blk {
namespace {

constexpr int kRun = 8;  // neighbouring values for each thread

__global__ void dequantize(const BlockShape shape, const View codes, const View scales, const View out) {
  wait_for_previous_kernel();
  for_each_element(
      shape.batches, shape.rows, ceil_div(shape.columns, kRun), [&](int64_t batch, int64_t row, int64_t run) {
        const int64_t first = run * kRun;
        const char* row_scales = scales.row(batch, row / shape.block_rows);
        const int count = least<int64_t>(kRun, shape.columns - first);
        int64_t group = first / shape.block_columns, left_in_group = 0, skipped = first % shape.block_columns;
        float scale = 0, values[kRun] = {};
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (i >= count) break;
          if (left_in_group-- == 0) {
            scale = load_float(row_scales + scales.scale_offset(group++), scales.element);
            left_in_group = shape.block_columns - (i == 0 ? skipped : 0) - 1;
          }
          values[i] = float(*reinterpret_cast<const __nv_fp8_e4m3*>(codes.at(batch, row, first + i))) * scale;
        }

        char* to = out.at(batch, row, first);
        if (count == kRun && out.element != Element::kFloat32 && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
          const auto pair = [&](int i) { return pack_pair(values[i], values[i + 1], out.element); };
          *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
          return;
        }
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (i < count) store_float(to + i * out.column_stride, out.element, values[i]);
        }
      });
}

}  // namespace

void launch_dequantize(const BlockShape& shape, const View& codes, const View& scales, const View& out,
                       cudaStream_t stream) {
  launch(dequantize, shape_for_elements(shape.batches * shape.rows * ceil_div(shape.columns, kRun)), stream,
         shape, codes, scales, out);
}

}  // namespace fp8blk
