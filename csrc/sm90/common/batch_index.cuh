// Finds the tiles of a product whose rows are counted on the GPU. A whole warp takes part.
#pragma once

#include "gemm/tile_scheduler.h"
#include "sm90/common/barriers.cuh"

namespace fp8blk::sm90 {

// Each lane counts the work in a 32nd of the batches, so that finding a unit walks only that span.
class BatchIndex {
 public:
  __device__ __forceinline__ BatchIndex(const TileScheduler& scheduler, bool is_needed,
                                        Units which = Units::kAll)
      : which_(which) {
    if (!is_needed) return;
    const int batches = scheduler.batches(), lane = lane_index();
    span_ = ceil_div(batches, 32);
    if (batches <= 1) {
      end_ = scheduler.count_units(0, batches, which);
      return;
    }
    end_ = scheduler.count_units(lane * span_, min((lane + 1) * span_, batches), which);
    for (int distance = 1; distance < min(batches, 32); distance *= 2) {
      const int64_t before = __shfl_up_sync(~0u, end_, distance);
      if (lane >= distance) end_ += before;
    }
  }

  __device__ __forceinline__ Tile find(const TileScheduler& scheduler, int64_t unit, int rank) const {
    const int owner = __ffs(__ballot_sync(~0u, unit < end_)) - 1;
    if (owner < 0) return {-1, 0, 0, 0};
    const int64_t before = owner > 0 ? __shfl_sync(~0u, end_, owner - 1) : 0;
    return scheduler.locate(owner * span_, unit - before, rank, which_);
  }

 private:
  Units which_;
  int span_ = 0;
  int64_t end_ = 0;  // units up to the end of this lane's span; no more than that in lanes with no batch
};

}  // namespace fp8blk::sm90
