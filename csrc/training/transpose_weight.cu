// A weight's transposed codes. A CTA takes one block of 128 x 128, and quantizes it if it is not codes yet.
#include "common/launch.cuh"
#include "training/patch.cuh"

namespace fp8blk::training {
namespace {

template <Element kElement>
__device__ __forceinline__ float scale_of_block(const Patch<kElement>& values, ScaleFormat format) {
  constexpr int kWarps = kThreads / 32;
  __shared__ float of_warps[kWarps];
  float of_rows[kPatch], of_columns[kPatch], amax = 0;
  values.find_largest(of_rows, of_columns);
#pragma unroll
  for (const float largest : of_columns) amax = max_or_nan(amax, largest);
  amax = max_over_lanes(amax, 32);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = amax;
  __syncthreads();
  return scale_of(max_over_lanes(of_warps[threadIdx.x % kWarps], kWarps), format);
}

template <Element kElement>
__global__ void __launch_bounds__(kThreads, bytes_of(kElement) == 4 ? 2 : 4)
    transpose_weight(const __grid_constant__ WeightParams params) {
  const unsigned row_tiles = ceil_div(params.rows, kTile), column_tiles = ceil_div(params.columns, kTile);
  const int across = blockIdx.x % column_tiles, down = blockIdx.x / column_tiles % row_tiles,
            batch = blockIdx.x / column_tiles / row_tiles;
  const int row = down * kTile, column = across * kTile, rows = params.rows - row,
            columns = params.columns - column;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Patch<kElement> values;
  values.load(
      params.w, [&](int i) { return params.w.at(batch, row + patch_row() + i, column + patch_column()); },
      rows - patch_row(), columns - patch_column());

  const Codes &plain = params.plain, &transposed = params.transposed;
  CodePatch codes;
  if constexpr (kElement == Element::kE4M3) {
    codes = values;
  } else {
    const float scale = scale_of_block(values, params.format);
    const Divider<kElement> divider(scale);
    const bool makes_plain = plain.codes.data != nullptr;
    if (threadIdx.x == 0) {
      if (makes_plain) *reinterpret_cast<float*>(plain.scales.at(batch, down, across)) = scale;
      *reinterpret_cast<float*>(transposed.scales.at(batch, across, down)) = scale;
    }
#pragma unroll
    for (int i = 0; i < kPatch; ++i) encode_row(codes, values, i, [&](int) { return divider; });
    if (makes_plain)
      CodeTile{plain.codes.at(batch, row, column), plain.codes.row_stride, rows, columns}.store(codes);
  }
  CodeTile{transposed.codes.at(batch, column, row), transposed.codes.row_stride, columns, rows}
      .store_transposed(codes);
}

}  // namespace

void launch_transpose_weight(const WeightParams& params, cudaStream_t stream) {
  const dim3 grid(unsigned(params.batches) * ceil_div(params.rows, kTile) * ceil_div(params.columns, kTile));
  const auto run = [&](auto element) {
    launch(transpose_weight<decltype(element)::value>, {grid, kThreads}, stream, params);
  };
  params.w.element == Element::kE4M3 ? run(ElementConstant<Element::kE4M3>{})
                                     : with_float_type(params.w.element, run);
}

}  // namespace fp8blk::training
