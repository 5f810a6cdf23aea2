// Each CTA's first tile of a dense product, in the fewest instructions. A lone warp takes about 5 ns for
// each, and a CTA that starts its loads late queues behind all the others. Plain C++.
#pragma once

#include "gemm/plan.h"

namespace fp8blk::sm90 {

class FirstWave {
 public:
  FirstWave() = default;

  // Only where one division finds the tile.
  static bool covers(const GemmShape& shape, const Plan& plan) {
    return shape.routing == Routing::kDense && shape.batches == 1 && plan.clusters <= kMaxClusters &&
           (plan.band == 1 || plan.clusters <= int64_t{plan.band} * plan.units_across(shape));
  }

  FirstWave(const GemmShape& shape, const Plan& plan) : m_(shape.m) {
    const TileScheduler scheduler(shape, plan.grid(), {});
    const int divisor = least(plan.band > 1 ? plan.band : plan.units_across(shape), kMaxClusters);
    reciprocal_ = ceil_div(1 << kShift, divisor);
    const auto origin = [&](int cluster, int rank) {
      const Tile tile = scheduler.locate_dense(cluster < plan.clusters ? cluster : 0, rank);
      return Offset{unsigned(tile.row), unsigned(tile.column)};
    };
    const Offset next = origin(1, 0), wrapped = origin(divisor, 0);
    for_cluster_ = next;
    for_quotient_ = {wrapped.row - divisor * next.row, wrapped.column - divisor * next.column};
    for (int rank = 0; rank < plan.cluster_size(); ++rank)
      for_rank_[rank] = origin(0, plan.splits > 1 ? 0 : rank);
  }

  FP8BLK_HOST_DEVICE Tile tile(unsigned cluster, int rank) const {
    const unsigned quotient = cluster * reciprocal_ >> kShift;
    return {0, int(for_rank_[rank].row + cluster * for_cluster_.row + quotient * for_quotient_.row), m_,
            int(for_rank_[rank].column + cluster * for_cluster_.column + quotient * for_quotient_.column)};
  }

 private:
  static constexpr int kShift = 16, kMaxClusters = 256;  // the reciprocal is exact below that

  struct alignas(8) Offset {
    unsigned row, column;
  };

  int m_;
  unsigned reciprocal_;
  Offset for_cluster_, for_quotient_, for_rank_[kMaxCluster];
};

}  // namespace fp8blk::sm90
