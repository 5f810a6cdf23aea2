#include "sm90/mxfp4_gemm/plan/prefill_moe.h"

namespace fp8blk::sm90::mxfp4::prefill_moe {

std::optional<Plan> plan_experts(const ExpertsRequest& request) {
  constexpr int kMostSlots = 1 << 30;  // with the gaps between the experts, the rows then fit an int
  const int64_t slots = int64_t{request.tokens} * request.top_k;
  if (!request.gated || request.inner % kGroup != 0 || request.batch_invariant || request.pairs == 0 ||
      slots > kMostSlots)
    return {};
  // These bounds on an expert's mean rows were measured on an H100. Each CTA that has a token gathers it
  // anew, which is faster than a copy only if experts are narrow and have one tile.
  const int64_t rows = slots / request.all_experts;
  const bool gathers = request.inner <= 2 * kBlockK && rows < 120;
  if (rows < (gathers ? 49 : 112)) return {};
  const int64_t likely_most = round_up(rows * 4 / 3 + 16, kRowMultiple);
  return Plan{int(least<int64_t>(likely_most, most_tile_rows(gathers))), request.pairs, gathers};
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
