#include "sm90/cutlass_gemm/gemm.h"

namespace fp8blk::sm90::stock {

void launch_gemm(const GemmParams& params, const Capacity& capacity, int sms, cudaStream_t stream) {
  if (params.shape.block_n == 1) return launch_kernel<1, 1>(params, sms, stream);
  // Without multicast L2 sets the pace. A pair has two tiles, of which the second may be past the weight.
  const int pairs = least(capacity.clusters[2], sms / 2);
  if (pairs > 0 && params.shape.n > 128) return launch_kernel<128, 2>(params, pairs, stream);
  launch_kernel<128, 1>(params, sms, stream);
}

}  // namespace fp8blk::sm90::stock
