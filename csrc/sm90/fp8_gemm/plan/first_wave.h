// Each CTA's first tile of a dense product, in the fewest instructions. A lone warp takes about 5 ns for
// each, and a CTA that starts its loads late queues behind all the others. Plain C++.
#pragma once

#include "sm90/fp8_gemm/plan/plan.h"

namespace fp8blk::sm90::fp8 {

class FirstWave {
 public:
  FirstWave() = default;

  // Only where one division finds the tile.
  static bool covers(const GemmShape& shape, const Plan& plan) {
    return shape.routing == Routing::kDense && shape.batches == 1 && plan.clusters <= kMaxClusters &&
           (plan.raster_group == 1 || plan.clusters <= int64_t{plan.raster_group} * plan.units_across(shape));
  }

  FirstWave(const GemmShape& shape, const Plan& plan) : m_(shape.m) {
    const TileScheduler scheduler(shape, plan.grid(), {});
    const int divisor =
        least(plan.raster_group > 1 ? plan.raster_group : plan.units_across(shape), kMaxClusters);
    reciprocal_ = ceil_div(1 << kShift, divisor);
    const auto origin = [&](int cluster) {
      const Tile tile = scheduler.locate_dense(cluster < plan.clusters ? cluster : 0, 0);
      return Offset{unsigned(tile.row), unsigned(tile.column)};
    };
    const Offset next = origin(1), wrapped = origin(divisor);
    for_cluster_ = next;
    for_quotient_ = {wrapped.row - divisor * next.row, wrapped.column - divisor * next.column};
  }

  FP8BLK_HOST_DEVICE int rows() const { return m_; }

  // `rank` counts among the cluster's tiles.
  FP8BLK_HOST_DEVICE Tile tile(const TileGrid& grid, unsigned cluster, int rank) const {
    const unsigned quotient = cluster * reciprocal_ >> kShift;
    const int row = cluster * for_cluster_.row + quotient * for_quotient_.row,
              column = cluster * for_cluster_.column + quotient * for_quotient_.column;
    return {0, row + grid.rank_down(rank) * grid.tile_rows, m_,
            column + grid.rank_across(rank) * grid.tile_columns};
  }

 private:
  static constexpr int kShift = 16, kMaxClusters = 256;  // the reciprocal is exact below that

  struct alignas(8) Offset {
    unsigned row, column;
  };

  int m_;
  unsigned reciprocal_;
  Offset for_cluster_, for_quotient_;
};

}  // namespace fp8blk::sm90::fp8
