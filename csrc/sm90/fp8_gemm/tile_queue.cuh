// A CTA's tiles, in order. A whole warp takes part.
//
// Clusters take units in turn. But an expert's last units may be half empty, and clusters that got many of
// those would run ahead: they would idle at the end, and their neighbours would no longer find the weights in
// L2. So such light units have turns of their own, from the last cluster down, and each cluster merges its
// two shares.
#pragma once

#include "sm90/common/batch_index.cuh"
#include "sm90/fp8_gemm/shared_memory.cuh"

namespace fp8blk::sm90::fp8 {

template <class T>
class TileQueue {
 public:
  __device__ __forceinline__ TileQueue(const Arguments& args, const ClusterRole& role)
      : args_(args),
        rank_(role.tile_rank),
        own_{{args.scheduler, !args.has_first_wave, merges() ? Units::kFull : Units::kAll},
             role.cluster + (args.has_first_wave ? args.plan.clusters : 0)},
        other_{{args.scheduler, merges(), Units::kLight}, args.plan.clusters - 1 - role.cluster} {
    if (merges()) waiting_ = take(other_);
  }

  // The first wave's tile is not among them.
  __device__ __forceinline__ Tile next() {
    const Tile tile = take(own_);
    if (!merges() || place_of(tile) < place_of(waiting_)) return tile;
    const Tile earlier = waiting_;
    const Share share = own_;
    waiting_ = tile, own_ = other_, other_ = share;
    return earlier;
  }

 private:
  // A smaller tile has no slab to skip, and fewer registers would spill.
  static constexpr bool kCanMerge = T::kTokens >= 128 && !T::kSwapAB && !T::kMTail && T::kFeedRegisters >= 56;

  struct Share {
    BatchIndex index;
    int64_t unit;
  };

  __device__ __forceinline__ bool merges() const { return kCanMerge && args_.deals_light_units_apart; }

  // The end of the work comes last.
  static __device__ __forceinline__ uint64_t place_of(const Tile& tile) {
    return uint64_t{unsigned(tile.batch)} << 32 | unsigned(tile.column);
  }

  __device__ __forceinline__ Tile take(Share& share) const {
    const int64_t unit = share.unit;
    share.unit += args_.plan.clusters;
    if (!args_.has_first_wave) return share.index.find(args_.scheduler, unit, rank_);
    return unsigned(unit) < args_.units ? args_.scheduler.locate_dense(unit, rank_) : Tile{-1, 0, 0, 0};
  }

  const Arguments& args_;
  const int rank_;
  Share own_, other_;
  Tile waiting_;  // the other share's next
};

}  // namespace fp8blk::sm90::fp8
