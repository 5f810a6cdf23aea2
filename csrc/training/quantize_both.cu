// Tokens, or their gradients, by rows and by columns. A CTA takes a run of tiles in one block of tokens.
#include "common/launch.cuh"
#include "training/token_tile.cuh"

namespace fp8blk::training {
namespace {

// Keeps a row's address from being worked out before the loop, for which there are no registers.
__device__ __forceinline__ int recomputed(int row) {
  asm volatile("" : "+r"(row));
  return row;
}

template <Element kElement>
__global__ void __launch_bounds__(kThreads, bytes_of(kElement) == 2 ? 3 : 2)
    quantize_both(const __grid_constant__ QuantizeBothParams params, int width, bool down_first) {
  const unsigned runs = ceil_div(params.columns, width);
  const unsigned blocks = params.tokens.blocks;
  const int begin = (down_first ? blockIdx.x / blocks : blockIdx.x % runs) * width,
            end = min(begin + width, params.columns);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const TokenBlock block(params.tokens, down_first ? blockIdx.x % blocks : blockIdx.x / runs);
  if (block.rows <= 0 && params.tokens.offsets.data != nullptr) return;

  int rows[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) rows[i] = block.first_row + min(patch_row() + i, block.rows - 1);
  if (params.index.data != nullptr) {
#pragma unroll
    for (int& row : rows)
      row = min(*reinterpret_cast<const unsigned*>(params.index.at(0, 0, row)), unsigned(params.x_rows - 1));
  }
#pragma unroll 1
  for (int first = begin; first < end; first += kTile) {
    const int column = first + patch_column();
    Patch<kElement> values;
    values.load(
        params.x, [&](int i) { return params.x.at(0, recomputed(rows[i]), column); },
        block.rows - patch_row(), params.columns - column);
    quantize_tile(values, block, first, params.columns, params.by_rows, params.by_columns, params.format);
  }
}

}  // namespace

void launch_quantize_both(const QuantizeBothParams& params, cudaStream_t stream) {
  // Finding an expert's rows takes as long as loading a tile, so a CTA of a large grid does it for several.
  constexpr int64_t kManyValues = 1 << 26;
  const bool is_large =
      params.index.data != nullptr && int64_t{params.tokens.rows} * params.columns >= kManyValues;
  const int width = is_large ? 4 * kTile : kTile;
  // Each token is gathered several times. All blocks take the same columns together, which then stay in L2.
  const bool down_first = params.index.data != nullptr;
  const dim3 grid(unsigned(params.tokens.blocks) * ceil_div(params.columns, width));
  with_float_type(params.x.element, [&](auto element) {
    launch(quantize_both<decltype(element)::value>, {grid, kThreads}, stream, params, width, down_first);
  });
}

}  // namespace fp8blk::training
