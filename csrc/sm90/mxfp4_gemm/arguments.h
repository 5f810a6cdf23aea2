// What the MXFP4 kernel is launched with.
#pragma once

#include <cuda.h>

#include "gemm/tile_scheduler.h"
#include "sm90/mxfp4_gemm/gemm.h"

namespace fp8blk::sm90::mxfp4 {

// One product. A tile's weights are two halves, each loaded by itself.
struct Phase {
  CUtensorMap weight_map, token_map, out_map;
  Exponents exponents;
  Tokens tokens;
  View bias, out;
  float* exchange;
  int n, blocks;
  int tile_step, half_step;  // in weights. The halves are neighbours, or gate and up
  int box_rows;              // of token_map, or 0 if the tokens are gathered
  int splits, sums_in_part;
  bool has_out_map;
  bool keeps_weights;  // in L2, even if no other tile reads them
  // The rest is for experts. A claim is one part of some neighbouring tiles.
  int tiles, tiles_in_claim, claims;  // of a slot group
  bool has_few_claims;                // so a CTA that held two would keep one from an idle CTA
  Divisor by_claims, by_splits;
};

constexpr int kStoreRows = 16;  // of a box of out_map

enum PhaseIndex { kFirst, kSecond, kDone };

struct Arguments {
  Phase phases[2];  // only experts have a second

  TileScheduler scheduler;
  int64_t dense_tiles;  // 0 unless the routing is dense
  int tile_rows;
  bool has_token_batches;

  Agenda agenda;  // null for a product
  Layer layer;
  int inner, most_slot_groups;
  Divisor by_top_k;

  FP8BLK_HOST_DEVICE bool has_experts() const { return agenda.counts != nullptr; }
};

// Each is in a source file of its own, so that they compile side by side.
void launch_for_few_tokens(const Arguments& args, const Plan& plan, cudaStream_t stream);
void launch_for_many_tokens(const Arguments& args, const Plan& plan, cudaStream_t stream);

// No arithmetic gives this NaN, so it marks a sum that has not come yet.
constexpr uint32_t kMissingSum = 0xFFFFFFFF;

}  // namespace fp8blk::sm90::mxfp4
