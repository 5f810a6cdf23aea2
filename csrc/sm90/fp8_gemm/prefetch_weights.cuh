// While the previous kernel runs, the scheduler warp pulls this CTA's first weights into L2. Using them would
// be a race, as that kernel may still write them; moving them is not.
//
// A lane takes a row, and a round a few loads of each. Rounds are real loads, which can be waited for.
// Prefetch instructions cannot: they fill the memory system's queues, and the running kernel's L2 hits then
// wait behind them.
#pragma once

#include "common/global_memory.cuh"
#include "sm90/fp8_gemm/shared_memory.cuh"

namespace fp8blk::sm90::fp8 {

template <class T>
class WeightPrefetch {
 public:
  __device__ __forceinline__ WeightPrefetch(const Arguments& args, const ClusterRole& role)
      : args_(args), begin_(role.blocks.begin * kBlockK), blocks_(role.blocks.end - role.blocks.begin) {}

  // Needs no barrier, and does not wait for its loads.
  __device__ __forceinline__ void start(const Tile& first) {
    if (aim(first, args_.plan.prefetch_blocks)) load_round(0, begin_);
    started_ = true;
  }

  // Goes through the tiles in the first `slots` slots, which the calling warp has filled.
  __device__ __forceinline__ void run(int slots) {
    Control& control = control_block();
#pragma unroll 1
    for (int slot = 0, budget = args_.plan.prefetch_blocks; slot < slots && budget > 0;
         ++slot, budget -= blocks_, started_ = false) {
      const Tile tile = control.tiles[slot];
      if (!aim(tile, budget)) continue;
      prefetch_scales(tile);
#pragma unroll 1
      for (int column = begin_; column < end_; column += args_.plan.prefetch_depth * kLoadBytes) {
#pragma unroll 1
        for (int row = 0; row < rows_; row += 32, started_ = false) {
          if (started_) continue;
          await_round();
          if (__any_sync(~0u, control.inputs_ready.test_wait(0))) return;
          load_round(row, column);
        }
      }
    }
  }

 private:
  static constexpr int kLoadBytes = 256;

  // Of the CTAs that will read the same weights, the top one fetches them.
  __device__ __forceinline__ bool aim(const Tile& tile, int budget) {
    const GemmParams& params = args_.params;
    origin_ = params.w.row(tile.batch, tile.column + lane_index());
    rows_ = min(args_.plan.prefetch_rows, params.shape.n - tile.column);
    end_ = min(begin_ + min(blocks_, budget) * kBlockK, params.shape.k);
    return rows_ > 0 && (tile.row == 0 || params.shape.routing != Routing::kDense);
  }

  __device__ __forceinline__ void load_round(int row, int column) {
    const char* first = origin_ + row * args_.params.w.row_stride + column;
    asm volatile("" : "+l"(first));  // or it is computed again for each load
    const int reach =
        row + lane_index() < rows_ ? min(end_ - column, args_.plan.prefetch_depth * kLoadBytes) : 0;
#pragma unroll
    for (int i = 0; i < kMaxPrefetchDepth; ++i) {
      if (i * kLoadBytes < reach) {
        asm volatile("ld.relaxed.gpu.global.L2::256B.u8 %0, [%1];"
                     : "=r"(bytes_[i])
                     : "l"(first + i * kLoadBytes)
                     : "memory");
      }
    }
  }

  __device__ __forceinline__ void await_round() const {
    uint32_t all = 0;
#pragma unroll
    for (uint32_t byte : bytes_) all |= byte;
    all = __reduce_or_sync(~0u, all);
    if (lane_index() == 0) control_block().sink = all;
  }

  __device__ __forceinline__ void prefetch_scales(const Tile& tile) const {
    const GemmParams& params = args_.params;
    const int lane = lane_index(), last_row = min(T::kWeights, params.shape.n - tile.column) - 1;
    const int group = args_.groups.of_part((begin_ / kBlockK + lane * blocks_ / 32) * T::kParts);
    const int row = args_.block_n.divide(tile.column + lane % 2 * last_row);
    prefetch_to_l2(params.w_scales.row(tile.batch, row) + params.w_scales.scale_offset(group));
  }

  const Arguments& args_;
  const int begin_, blocks_;
  const char* origin_;
  int rows_, end_;
  uint32_t bytes_[kMaxPrefetchDepth] = {};
  bool started_ = false;  // the next round has been loaded already
};

}  // namespace fp8blk::sm90::fp8
