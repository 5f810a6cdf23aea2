// An sm100 product on the host, from the very arguments that its kernel would get.
#pragma once

#include <array>

#include "sm100/gemm.h"

namespace fp8blk::sm100 {

struct Rehearsal {
  bool can_implement;       // CUTLASS's verdict, once it is shown the groups' sizes
  bool layouts_are_stock;   // each scale layout equals the one that CUTLASS makes for contiguous scales
  std::array<int, 3> grid;  // of CUTLASS's kernel
};

// Fills the table of groups and copies the scales as the first launch does. Then multiplies in float64,
// finding every code and scale through CUTLASS's arguments and layouts. All views are of host memory; `out`
// is fp32. Throws if TMA could not address an operand.
Rehearsal rehearse(const GemmParams& params, const Plan& plan, int expected_m, const Allocate& allocate);

}  // namespace fp8blk::sm100
