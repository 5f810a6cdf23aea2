// How a chain's weights are shared out among the CTAs, and what lies where in its workspace. Plain C++.
//
// A unit is two K blocks of a tile of 128 weight rows. A step, which is one product, numbers its units along
// K, tile after tile, and each CTA takes an equal run of them (stream-K). The part of a run that lies in one
// tile is a segment. A gated product's tiles are gate and up in turn, and a pair of them gives a group of its
// result.
#pragma once

#include "sm90/chain/chain.h"
#include "sm90/common/hardware.h"

namespace fp8blk::sm90::chain {

constexpr int kTokens = 16, kTileRows = 128, kUnitBlocks = 2, kUnitK = kUnitBlocks * kBlockK;
constexpr int kMaxUnits = 384;  // of a CTA, which holds their scales in shared memory

// What a unit needs of the input, in the workspace and in shared memory.
struct TokenUnit {
  char codes[kUnitBlocks][kTokens][kBlockK];  // with the 128-byte swizzle
  float scales[kUnitBlocks][kTokens];
};

struct Run {
  int begin, end;
};

struct Step {
  int depth, units;  // of a tile, and of all tiles
  int groups;        // of the result
  bool is_gated;
  int share;       // units of a CTA
  int first_unit;  // the shares of the steps before
  Divisor by_depth, by_share;
  // Offsets into the workspace, in bytes.
  int ready;     // counts the groups of the input that have been written
  int arrivals;  // count, for each group of the result, the units that have been summed
  int input;     // a TokenUnit for each 256 values of K
  int squares;   // before a norm, each group's sum of squares: [kTokens, K / 128]

  FP8BLK_HOST_DEVICE Run run_of(int cta) const {
    return {least(cta * share, units), least((cta + 1) * share, units)};
  }
  // Where a tile's segments have their sums. Each CTA uses the places of its own number plus the tile's.
  FP8BLK_HOST_DEVICE Run places_of(int tile) const {
    return {int(by_share.divide(tile * depth)) + tile,
            int(by_share.divide((tile + 1) * depth - 1)) + tile + 1};
  }
  FP8BLK_HOST_DEVICE int block_row(int tile) const {
    return is_gated ? (tile >> 1) + (tile & 1) * groups : tile;
  }
};

struct Plan {
  Step steps[kSteps];
  int ctas, units;    // units: the most that a CTA has in all steps
  int counter_bytes;  // with which the workspace starts
  int sums;           // [places, kTokens, 128] in fp32, which the steps use in turn
  int bytes;
};

// `bytes` is 0 if the kernel does not take the chain.
Plan plan_chain(const Params& params, int sms);

}  // namespace fp8blk::sm90::chain
