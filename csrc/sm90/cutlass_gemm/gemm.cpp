#include "sm90/cutlass_gemm/gemm.h"

namespace fp8blk::sm90::stock {
namespace {

bool lie_in_columns(const View& scales, int rows) {
  const View columns{scales.data, 0, scales.column_stride, rows == 1 ? 4 : scales.row_stride};
  return columns.has_aligned_rows(4) && columns.row_stride >= 4 * int64_t{rows};
}

}  // namespace

void launch_gemm(const GemmParams& params, const Capacity& capacity, int sms, cudaStream_t stream) {
  if (params.shape.block_n == 1) return launch_kernel<1, 1>(params, sms, stream);
  // Without multicast L2 sets the pace. A pair has two tiles, of which the second may be past the weight.
  const int pairs = least(capacity.clusters[2], sms / 2);
  if (pairs > 0 && params.shape.n > 128 && lie_in_columns(params.a_scales, params.shape.m))
    return launch_kernel<128, 2>(params, pairs, stream);
  launch_kernel<128, 1>(params, sms, stream);
}

}  // namespace fp8blk::sm90::stock
