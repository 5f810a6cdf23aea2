// How to launch the MXFP4 kernel for dense products of few rows. Plain C++.
#pragma once

#include "sm90/mxfp4_gemm/plan/plan.h"

namespace fp8blk::sm90::mxfp4::decode {

constexpr int kMostParts = 4, kMostStages = 8;  // of a CTA, and of a part
constexpr int kControlBytes = 1024;             // the barriers; keeps the tokens aligned for the swizzle
constexpr int kWarpRows = kSlabRows / 4;
constexpr int kInboxRowBytes = 32 * 16;  // what a warp sends at a time

struct Variant {
  int tokens;
  int warpgroups;  // the most that do the math
  int registers, math_registers = registers;

  constexpr int scales() const { return greatest(tokens, 16); }  // places for those of a K block
};

constexpr Variant kVariants[] = {{8, 4, 80}, {16, 4, 80}, {32, 4, 80}, {64, 4, 96, 112}, {128, 3, 128, 160}};

// A CTA's buffers, in bytes. After kControlBytes come its parts, each with its stages, its tokens' scales and
// its bands' exponents, and then the inbox.
struct Layout {
  int part_bytes, stage_bytes, band_bytes;
  int scales, exponents;  // from the start of a part
  int inbox, total;
};

// A tile has `slabs` of weights. Its K is cut among `splits` CTAs, and among `parts` in each. A warpgroup
// multiplies one slab in one part.
struct Plan {
  int variant = 0;
  int slabs = 1, parts = 1, splits = 1;
  int part_blocks = 0;  // the most K blocks in a part
  int stages = 0;       // of each part
  int window = 0;       // how many of them may be on their way
  Layout layout{};
  double microseconds = INFINITY;

  constexpr int pieces() const { return splits * parts; }
  constexpr int math_warps() const { return 4 * slabs * parts; }
  constexpr int inbox_rows() const { return ceil_div(kVariants[variant].tokens, 8 * parts) * (splits - 1); }
};

// Takes for ever if the kernel does not serve the request.
Plan plan_product(const Request& request);

}  // namespace fp8blk::sm90::mxfp4::decode
