#include "sm100/plan.h"

namespace fp8blk::sm100 {
namespace {

constexpr int kMaxSwizzledK = 1 << 28;  // CUTLASS steps over 128 rows' swizzled scales with an int

// Whether no piece of `step` values straddles two blocks.
bool blocks_hold_whole(int step, int block, int size) { return block % step == 0 || block >= size; }

Variant choose_variant(const Request& request, int sms) {
  const GemmShape& shape = request.shape;
  if (!blocks_hold_whole(128, shape.block_k, shape.k)) {
    // Every run of a list would need room for 128 rows' swizzled scales, and a list can have a run a row.
    const bool can_swizzle = shape.k <= kMaxSwizzledK && shape.listed_runs == 0;
    return request.exponents && can_swizzle ? Variant::kMxfp8 : Variant::kFineGroups;
  }
  if (!blocks_hold_whole(128, shape.block_n, shape.n)) return Variant::kRowScales;
  // The three below should give the same bits, but the hardware does not promise it.
  if (request.batch_invariant) return Variant::kOneSm;
  const int m = request.expected_m;
  if (m <= spec_of(Variant::kFewTokens).tokens) return Variant::kFewTokens;
  const int idle_rows = round_up(m, spec_of(Variant::kTwoSms).tokens) - round_up(m, 128);
  return sms >= 2 && idle_rows <= m / 8 ? Variant::kTwoSms : Variant::kOneSm;
}

}  // namespace

Plan choose_plan(const Request& request, int device_sms) {
  const int sms = request.num_sms > 0 ? least(request.num_sms, device_sms) : device_sms;
  const Variant variant = choose_variant(request, sms);
  // The operand that each wave reads again should be the smaller, which L2 is likelier to keep.
  return {variant, sms - sms % spec_of(variant).sms, request.expected_m <= request.shape.n};
}

std::string describe(const Plan& plan) {
  using std::to_string;
  const VariantSpec spec = spec_of(plan.variant);
  return std::string("sm100 ") + spec.name + ": tiles of " + to_string(spec.tokens) + " tokens x " +
         to_string(spec.weights) + " weights" + (spec.swap_ab ? ", swap-AB, " : ", ") + to_string(plan.sms) +
         " CTAs";
}

}  // namespace fp8blk::sm100
