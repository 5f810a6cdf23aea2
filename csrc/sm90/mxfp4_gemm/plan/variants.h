// The compiled forms of the MXFP4 kernel. Plain C++.
#pragma once

#include "sm90/common/hardware.h"

namespace fp8blk::sm90::mxfp4 {

constexpr int kGroup = 32;  // weights that share an exponent
constexpr int kWeightBlockBytes = kBlockK / 2;
constexpr int kMostSplitTokens = 64;  // of a tile whose K is split

struct Variant {
  int warpgroups;  // that do the math
  int slabs;       // for each of them
  int tokens;      // the most that a tile can have
  int stages;
  int registers;             // for each thread at the launch
  int math_registers = 0;    // unless 0, the math warps take this many, and the others keep the rest
  bool fine_groups = false;  // the tokens have a scale for every 32 values, instead of every 128

  constexpr int weights() const { return warpgroups * slabs * kSlabRows; }
  // Its tile holds gate and up for a whole group of activations.
  constexpr bool serves_experts() const { return weights() == 2 * kBlockK; }
  // One warp can gather a tile's tokens as fast as they are multiplied.
  constexpr bool gathers() const { return serves_experts() && tokens <= 64; }
};

enum VariantIndex { kNarrow64, kWide32, kWide64, kWide128, kFine64 };

// With few tokens a warp mostly waits for its own instructions, so wide tiles get four warpgroups if they
// fit.
constexpr Variant kVariants[] = {
    {.warpgroups = 2, .slabs = 1, .tokens = 64, .stages = 8, .registers = 128},
    {.warpgroups = 4, .slabs = 1, .tokens = 32, .stages = 6, .registers = 80, .math_registers = 88},
    {.warpgroups = 4, .slabs = 1, .tokens = 64, .stages = 6, .registers = 96, .math_registers = 104},
    {.warpgroups = 2, .slabs = 2, .tokens = 128, .stages = 4, .registers = 168, .math_registers = 232},
    {.warpgroups = 2, .slabs = 1, .tokens = 64, .stages = 8, .registers = 168, .fine_groups = true},
};

// A tile is multiplied by the first of these `wgmma` widths that holds its tokens.
constexpr int kWidths[] = {8, 16, 32, 64, 80, 96, 112, 128};

constexpr int width_for(int tokens) {
  for (const int width : kWidths) {
    if (tokens <= width) return width;
  }
  return 0;
}

}  // namespace fp8blk::sm90::mxfp4
