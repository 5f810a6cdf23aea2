// How the tiles of a weight gradient are dealt to the SMs.
#pragma once

#include <cuda_runtime_api.h>

#include "sm90/weight_gradient/weight_gradient.h"

namespace fp8blk::sm90::weight_gradient {

constexpr int kRows = 256, kColumns = 128;  // of a tile

struct Place {
  int matrix, row, column;
};

// A cluster's CTAs take neighbouring tiles with the same rows, which count as one here. The tiles of full
// waves are one item of work each. The last tiles are divided into more items, so that they fill the SMs.
struct Schedule {
  int cluster, clusters;  // CTAs in one, and how many run at once
  int row_tiles, column_tiles;
  int whole_tiles, last_tiles;
  int halves = 1;  // 2 if a last tile's rows are cut in two
  int splits =
      1;  // of a last tile's blocks of tokens. If there are several, a second kernel adds their sums.
  int items;
  Divisor in_matrix, in_split, by_splits;

  // `pairs` is how many clusters of two CTAs can run at once.
  Schedule(const Params& params, int sms, int pairs, bool may_split) {
    // An odd tile leaves its neighbour's SM idle, which costs a narrow matrix more than sharing loads gains.
    const int across = ceil_div(params.columns, kColumns);
    cluster = pairs > 0 && sms > 1 && (across % 2 == 0 || across > 8) ? 2 : 1;
    clusters = cluster == 1 ? sms : least(sms / 2, pairs);
    row_tiles = ceil_div(params.rows, kRows), column_tiles = ceil_div(across, cluster);
    const int tiles = params.experts * row_tiles * column_tiles;
    last_tiles = tiles % clusters, whole_tiles = tiles - last_tiles;
    if (last_tiles > 0) divide_last_tiles(ceil_div(params.blocks, params.experts), may_split);
    items = whole_tiles + last_tiles * halves * splits;
    in_matrix = Divisor(row_tiles * column_tiles), in_split = Divisor(greatest(last_tiles * halves, 1));
    by_splits = Divisor(splits);
  }

  // How many matrices Params::partial_sums needs.
  int partial_tiles() const { return splits > 1 ? splits * last_tiles * cluster : 0; }

  FP8BLK_HOST_DEVICE int partial_tile(int split, int last_tile, int rank) const {
    return (split * last_tiles + last_tile) * cluster + rank;
  }

  FP8BLK_HOST_DEVICE Place place_of(unsigned tile, int rank) const {
    constexpr unsigned kRasterRows = 8;  // tiles in a column of a rasterization group
    const unsigned matrix = in_matrix.divide(tile), index = tile - matrix * row_tiles * column_tiles;
    const unsigned in_group = kRasterRows * column_tiles, top = index / in_group * kRasterRows;
    const unsigned height = least(kRasterRows, row_tiles - top);
    return {int(matrix), int(top + index % in_group % height) * kRows,
            int(index % in_group / height * cluster + rank) * kColumns};
  }

 private:
  void divide_last_tiles(int blocks, bool may_split) {
    constexpr int kMostWaves = 3, kMostSplits = 32;
    // In the time that a tile takes for one block of tokens, about a microsecond.
    constexpr float kHalfTile = 0.6f, kEpilogue = 2, kSumLaunch = 2, kSumOfTile = 0.045f;
    float least_time = blocks + kEpilogue;
    for (int rows = 1; rows <= 2; ++rows) {
      for (int tokens = 1; tokens <= (may_split ? least(blocks, kMostSplits) : 1); ++tokens) {
        const int waves = ceil_div(last_tiles * rows * tokens, clusters);
        if (waves > kMostWaves) break;
        const float sum = tokens > 1 ? kSumLaunch + kSumOfTile * tokens * last_tiles * cluster : 0;
        const float time = waves * (ceil_div(blocks, tokens) + kEpilogue) * (rows == 2 ? kHalfTile : 1) + sum;
        if (time < least_time) least_time = time, halves = rows, splits = tokens;
      }
    }
  }
};

void launch_product(const Params& params, const Schedule& schedule, cudaStream_t stream);

}  // namespace fp8blk::sm90::weight_gradient
