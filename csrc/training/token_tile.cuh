// Quantizing a tile of tokens in groups along its rows, and in groups along its columns.
#pragma once

#include "training/patch.cuh"

namespace fp8blk::training {

// One block of tokens, which all have the same expert.
struct TokenBlock {
  int index, first_row, rows;

  // A block between two experts has no rows. The whole CTA must call.
  __device__ __forceinline__ TokenBlock(const TokenBlocks& tokens, int block) : index(block) {
    int2 span{block * kTile, tokens.rows};
    if (tokens.offsets.data != nullptr) {
      __shared__ int2 found;
      const auto end_of = [&](int expert) {
        return expert < 0
                   ? 0
                   : clamped(*reinterpret_cast<const int*>(tokens.offsets.at(0, 0, expert)), 0, tokens.rows);
      };
      bool is_found = false;
      for (int expert = threadIdx.x; expert < tokens.experts; expert += kThreads) {
        const int start = end_of(expert - 1), end = end_of(expert), before = block - start / kTile - expert;
        if (before >= 0 && before < ceil_div(end - start, kTile))
          found = {start + before * kTile, end}, is_found = true;
      }
      span = __syncthreads_or(is_found) ? found : int2{0, 0};
    }
    first_row = span.x, rows = min(span.y - span.x, kTile);
  }
};

// The tile starts at `first_column` of `columns`, and its values past the block's rows are zero. The
// whole CTA must call.
template <Element kElement>
__device__ __forceinline__ void quantize_tile(const Patch<kElement>& values, const TokenBlock& block,
                                              int first_column, int columns, const Codes& by_rows,
                                              const Codes& by_columns, ScaleFormat format) {
  // Rows first, then columns. The padding spreads the rows' writes over the banks.
  __shared__ __align__(16) float largest[2][kPatches][kTile + 4];
  __shared__ __align__(16) Divider<kElement> dividers[2][kTile];
  const bool makes_rows = by_rows.codes.data != nullptr, makes_columns = by_columns.codes.data != nullptr;
  columns = min(columns - first_column, kTile);

  float own[2][kPatch];
  values.find_largest(own[0], own[1]);
#pragma unroll
  for (int i = 0; i < kPatch; i += 4) {
    const auto quad = [&](int side) {
      return float4{own[side][i], own[side][i + 1], own[side][i + 2], own[side][i + 3]};
    };
    *reinterpret_cast<float4*>(&largest[0][threadIdx.x % kPatches][patch_row() + i]) = quad(0);
    *reinterpret_cast<float4*>(&largest[1][threadIdx.x / kPatches][patch_column() + i]) = quad(1);
  }
  __syncthreads();

  const int side = threadIdx.x / kTile, line = threadIdx.x % kTile;
  float amax = 0;
#pragma unroll
  for (int patch = 0; patch < kPatches; ++patch) amax = max_or_nan(amax, largest[side][patch][line]);
  const float scale = scale_of(amax, format);
  dividers[side][line] = Divider<kElement>(scale);
  if (side == 0 && makes_rows && line < block.rows)
    *reinterpret_cast<float*>(by_rows.scales.at(0, block.first_row + line, first_column / kTile)) = scale;
  if (side == 1 && makes_columns && line < columns)
    *reinterpret_cast<float*>(by_columns.scales.at(0, block.index, first_column + line)) = scale;
  __syncthreads();

  // With both in one block of code, each value is widened once.
  const auto encode = [&]<bool kRows, bool kColumns>() {
    CodePatch of_rows, of_columns;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      if (kRows) encode_row(of_rows, values, i, [&](int) { return dividers[0][patch_row() + i]; });
      if (kColumns) encode_row(of_columns, values, i, [&](int j) { return dividers[1][patch_column() + j]; });
    }
    const View &rows = by_rows.codes, &blocks = by_columns.codes;
    if (kRows)
      CodeTile{rows.row(0, block.first_row) + first_column, rows.row_stride, block.rows, columns}.store(
          of_rows);
    if (kColumns)
      CodeTile{blocks.row(block.index, first_column), kTile, columns, kTile}.store_transposed(of_columns);
  };
  if (makes_rows && makes_columns) {
    encode.template operator()<true, true>();
  } else if (makes_rows) {
    encode.template operator()<true, false>();
  } else if (makes_columns) {
    encode.template operator()<false, true>();
  }
}

}  // namespace fp8blk::training
