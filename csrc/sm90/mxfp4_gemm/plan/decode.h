// How to launch the MXFP4 kernel for dense products of few rows. Plain C++.
#pragma once

#include "sm90/mxfp4_gemm/plan/plan.h"

namespace fp8blk::sm90::mxfp4::decode {

constexpr int kMostParts = 4, kMostStages = 6;  // of a CTA, and of a part
constexpr int kControlBytes = 1024;             // the barriers; keeps the tokens aligned for the swizzle
constexpr int kWarpRows = kSlabRows / 4;
constexpr int kFragmentBytes = kWarpRows * 8 * 4;

struct Variant {
  int tokens;
  int warpgroups;  // the most that do the math
  int registers, math_registers = registers;

  constexpr int scales() const { return greatest(tokens, 16); }  // places for those of a K block
};

constexpr Variant kVariants[] = {{8, 4, 96}, {16, 4, 96}, {32, 4, 96}, {64, 4, 96, 112}, {128, 3, 128, 160}};

// Where a CTA's buffers begin, in bytes, after the tokens at kControlBytes. Each holds its parts' shares in
// turn.
struct Layout {
  int weights, exponents, scales, inbox;
  int total;

  constexpr bool inbox_reuses_stages() const { return inbox == kControlBytes; }
};

// A tile has `slabs` of weights. Its K is cut among `splits` CTAs, and among `parts` in each. A warpgroup
// multiplies one slab in one part.
struct Plan {
  int variant = 0;
  int slabs = 1, parts = 1, splits = 1;
  int part_blocks = 0;  // the most K blocks in a part
  int stages = 0;       // of each part
  Layout layout{};
  double microseconds = INFINITY;

  constexpr int pieces() const { return splits * parts; }
};

// Takes for ever if the kernel does not serve the request.
Plan plan_product(const Request& request);

}  // namespace fp8blk::sm90::mxfp4::decode
