#include "sm90/mxfp4_gemm/plan/prefill.h"

namespace fp8blk::sm90::mxfp4::prefill {

Plan plan_product(const Request& request) {
  const GemmShape& shape = request.shape;
  const int pairs = request.clusters(2);
  Plan best;
  if (request.batch_invariant || shape.block_k != kBlockK || pairs == 0) return best;
  const bool dense = shape.routing == Routing::kDense;
  // As measured on an H200. Upconverting takes so long that fewer slabs than three are hardly faster.
  for (int rows = kTokens; rows >= (dense ? kTokens - kSlabRows : kTokens); rows -= kSlabRows) {
    const int down = ceil_div(request.expected_m + (dense ? 0 : kSlabRows / 4), rows);
    const int64_t items = int64_t{request.expected_batches} * down * ceil_div(shape.n, 2 * kWeights);
    const double item = shape.k_blocks() * (rows == kTokens ? 0.85 : 0.79) + 1.3;
    const double time = 7 + ceil_div(items, pairs) * item;
    if (time < best.microseconds) best = {rows, dense ? int(least<int64_t>(items, pairs)) : pairs, time};
  }
  constexpr double kLeastWeights = 1 << 20;  // for which the estimate below holds
  const double weights = double(shape.n) * shape.k;
  if (dense && shape.batches == 1 && shape.k % kGroup == 0 && weights >= kLeastWeights) {
    const double time =
        10 + 0.5e-6 * weights + greatest(1.9e-7 * weights * shape.m / request.sms, 0.2 * shape.k_blocks());
    if (time < best.microseconds) best.takes_fp8_kernel = true, best.microseconds = time;
  }
  return best;
}

}  // namespace fp8blk::sm90::mxfp4::prefill
