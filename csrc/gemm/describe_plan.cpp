#include <sstream>

#include "gemm/plan.h"

namespace fp8blk::sm90 {

std::string describe(const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  std::ostringstream text;
  text << "sm90 variant " << plan.variant << ": tiles of " << variant.tokens << " tokens x "
       << variant.weights << " weights";
  if (variant.swapped()) text << ", operands swapped";
  if (variant.rimmed()) text << ", taking the last rows along";
  if (variant.gated()) text << ", gated";
  if (variant.quantizes()) text << (variant.paired() ? ", quantizing in pairs" : ", quantizing inside");
  if (plan.quantizers_share_blocks) text << " with all warps on each block";
  if (plan.quantizer_sms > 0) text << ", beside a quantizer on " << plan.quantizer_sms << " SMs";
  if (plan.splits > 1) text << ", K split in " << plan.splits;
  if (plan.cluster_size() > plan.splits)
    text << ", multicast over " << plan.cluster_rows << " x " << plan.cluster_columns;
  text << ", " << plan.stages << " stages, " << plan.clusters * plan.cluster_size() << " CTAs";
  return text.str();
}

}  // namespace fp8blk::sm90
