// How the tiles of a weight gradient are dealt to the SMs.
#pragma once

#include "sm90/weight_gradient/weight_gradient.h"

namespace fp8blk::sm90::weight_gradient {

constexpr int kRows = 256, kColumns = 128;  // of a tile

// A cluster's CTAs take neighbouring tiles with the same rows, which count as one here.
struct Schedule {
  int cluster, clusters;  // CTAs in one, and how many run at once
  int row_tiles, column_tiles, tiles;
  int cut;  // this many last tiles are cut in two, so that they fill the last wave better

  // `pairs` is how many clusters of two CTAs can run at once.
  Schedule(const Params& params, int sms, int pairs)
      : cluster(pairs > 0 && sms > 1 && params.columns > kColumns ? 2 : 1),
        clusters(cluster == 1 ? sms : least(sms / 2, pairs)),
        row_tiles(ceil_div(params.rows, kRows)),
        column_tiles(ceil_div(params.columns, cluster * kColumns)),
        tiles(params.splits * params.experts * row_tiles * column_tiles),
        cut(2 * (tiles % clusters) <= clusters ? tiles % clusters : 0) {}
};

// The fastest count for Params::splits. Its partial sums fill at most four waves.
inline int choose_splits(Params params, int sms, int pairs) {
  constexpr int kMostSplits = 32, kMostWaves = 4;
  // In the time that a tile takes for one block of tokens, about a microsecond.
  constexpr float kCutTile = 0.65f, kEpilogue = 2, kSumLaunch = 3, kSummedValues = 5e5f;
  const int blocks = ceil_div(params.blocks, params.experts);
  int best = 1;
  float least_time = 0;
  for (params.splits = 1; params.splits <= least(kMostSplits, blocks); ++params.splits) {
    const Schedule schedule(params, sms, pairs);
    if (schedule.tiles > kMostWaves * schedule.clusters) break;
    const float waves =
        ceil_div(schedule.tiles - schedule.cut, schedule.clusters) + (schedule.cut > 0 ? kCutTile : 0);
    const float values = float(params.splits * params.experts) * params.rows * params.columns;
    const float time = waves * (ceil_div(blocks, params.splits) + kEpilogue) +
                       (params.splits > 1 ? kSumLaunch + values / kSummedValues : 0);
    if (params.splits == 1 || time < least_time) best = params.splits, least_time = time;
  }
  return best;
}

}  // namespace fp8blk::sm90::weight_gradient
