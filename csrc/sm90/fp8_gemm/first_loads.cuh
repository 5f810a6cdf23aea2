// A dense product's first lap round the stages, with as few instructions before it as can be. It uses no
// multicast, so it need not wait for the cluster.
#pragma once

#include "sm90/fp8_gemm/shared_memory.cuh"

namespace fp8blk::sm90::fp8 {

__device__ __forceinline__ uint64_t weight_hint(const Arguments& args) {
  return args.plan.stream_weights ? kDropFromL2 : kKeepInL2;
}

// The box of an operand's codes that starts at a row.
struct Box {
  const CUtensorMap* map;
  int row, bytes;

  __device__ __forceinline__ Box(const CUtensorMap* maps, const Boxes& boxes, int first_row)
      : map(maps + (first_row >= boxes.last_row)),
        row(min(first_row, boxes.last_row)),
        bytes(first_row >= boxes.last_row ? boxes.last_bytes : boxes.whole_bytes) {}
};

__device__ __forceinline__ Box token_box(const Arguments& args, const TensorMaps& maps, int row) {
  return {maps.a, args.a_boxes, row};
}
__device__ __forceinline__ Box weight_box(const Arguments& args, const TensorMaps& maps, int row) {
  return {maps.w, args.w_boxes, row};
}

// Gives the bytes that it asked for.
template <class T>
__device__ __forceinline__ int load_m_tail(const Arguments& args, const TensorMaps& maps,
                                           const MTailSlice& slice, int stage, int block) {
  if (slice.rows <= 0) return 0;
  load_box(maps.a[1], control_block().stage_full[stage], kKeepInL2, Shared<T>{args.layout}.m_tail(stage),
           block * kBlockK, slice.row);
  return args.a_boxes.last_bytes;
}

template <class T>
__device__ __forceinline__ void expect_codes(int stage, int token_bytes, int weight_bytes) {
  Control& control = control_block();
  if constexpr (T::kQuantizes && !T::kPaired) control.tokens_full[stage].arrive_and_expect_tx(token_bytes);
  control.stage_full[stage].arrive_and_expect_tx(weight_bytes + (T::kQuantizes ? 0 : token_bytes));
}

// The blocks of the first tile that FirstLap takes care of.
__device__ __forceinline__ int blocks_in_first_lap(const Arguments& args, const ClusterRole& role) {
  return args.has_first_wave ? min(args.plan.stages, role.blocks.end - role.blocks.begin) : 0;
}

template <class T>
class FirstLap {
 public:
  // For the whole warp, while the barriers are being set up.
  __device__ __forceinline__ FirstLap(const Arguments& args, const TensorMaps& maps, const Tile& tile)
      : args_(args),
        maps_(maps),
        tile_(tile),
        tokens_(token_box(args, maps, tile.row)),
        weights_(weight_box(args, maps, weight_row<T>(args, tile, 0))) {
    // Worked out here, and not again after the wait.
    asm volatile("" : "+l"(tokens_.map), "+l"(weights_.map), "+r"(tokens_.row), "+r"(weights_.row));
    if (cute::elect_one_sync()) {
      prefetch_descriptor(weights_.map), prefetch_descriptor(tokens_.map);
      if constexpr (T::kMTail) prefetch_descriptor(&maps.a[1]);
      if (loads_scales()) prefetch_descriptor(&maps.a_scales);
    }
    __syncwarp();
  }

  // For one thread.
  __device__ __forceinline__ void load(const ClusterRole& role) const {
    wait_for_previous_kernel();
    load_stage(role, 0);
    load_token_scales(role);
    control_block().inputs_ready.arrive();
#pragma unroll 1
    for (int stage = 1; stage < blocks_in_first_lap(args_, role); ++stage) load_stage(role, stage);
  }

 private:
  __device__ __forceinline__ bool loads_scales() const { return T::kTokens >= 64 && args_.has_a_scales_map; }

  __device__ __forceinline__ void load_stage(const ClusterRole& role, int stage) const {
    const Shared<T> shared{args_.layout};
    Control& control = control_block();
    const Barrier& full = control.stage_full[stage];
    const Barrier& tokens_full = T::kQuantizes ? control.tokens_full[stage] : full;
    const auto load = [&](const Box& box, const Barrier& barrier, uint64_t hint, char* to) {
      load_box(*box.map, barrier, hint, to, (role.blocks.begin + stage) * kBlockK, box.row);
      return box.bytes;
    };
    int weight_bytes = load(weights_, full, weight_hint(args_), shared.weights(stage));
    int token_bytes = T::kPaired ? 0 : load(tokens_, tokens_full, kKeepInL2, shared.tokens(stage));
    if (T::kHalves || args_.plan.cluster_rows > 1) {
      weight_bytes += load(weight_box(args_, maps_, weight_row<T>(args_, tile_, T::kWeights / 2)), full,
                           weight_hint(args_), shared.weights(stage) + T::kWeights / 2 * kBlockK);
    }
    if (T::kTokens >= 64 && !T::kPaired && args_.plan.cluster_columns > 1) {
      token_bytes += load(token_box(args_, maps_, tile_.row + T::kTokens / 2), full, kKeepInL2,
                          shared.tokens(stage) + T::kTokens / 2 * kBlockK);
    }
    token_bytes +=
        load_m_tail<T>(args_, maps_, m_tail_slice<T>(args_, tile_.row), stage, role.blocks.begin + stage);
    expect_codes<T>(stage, token_bytes, weight_bytes);
  }

  // Those of the first kChunkSlots chunks. Asked for later, they would queue behind the whole lap.
  __device__ __forceinline__ void load_token_scales(const ClusterRole& role) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunkSlots; ++chunk) {
      const int block = role.blocks.begin + chunk * T::kChunkBlocks;
      if (!loads_scales() || block >= role.blocks.end) break;
      load_box(maps_.a_scales, control_block().chunk_full[chunk], kKeepInL2,
               Shared<T>{args_.layout}.token_scales(chunk), tile_.row, block * T::kParts);
    }
  }

  const Arguments& args_;
  const TensorMaps& maps_;
  const Tile tile_;
  Box tokens_, weights_;
};

}  // namespace fp8blk::sm90::fp8
