// A dense product's first lap round the stages, with as few instructions before it as can be. It uses no
// multicast, so it need not wait for the cluster.
#pragma once

#include "gemm/sm90/shared_memory.cuh"

namespace fp8blk::sm90 {

__device__ __forceinline__ void load_box(const CUtensorMap& map, const Barrier& full, uint64_t hint, void* to,
                                         int column, int row, int batch = 0) {
  cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(const_cast<Barrier*>(&full)), hint, to,
                               column, row, batch);
}

constexpr uint64_t kKeepInL2 = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

__device__ __forceinline__ uint64_t weight_hint(const Arguments& args) {
  return args.plan.stream_weights ? uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST) : kKeepInL2;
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

template <class T>
__device__ __forceinline__ void expect_codes(int stage, int token_bytes, int weight_bytes) {
  Control& control = control_block();
  if constexpr (T::kQuantizes && !T::kPaired) control.tokens_full[stage].arrive_and_expect_tx(token_bytes);
  control.stage_full[stage].arrive_and_expect_tx(weight_bytes + (T::kQuantizes ? 0 : token_bytes));
}

// The blocks of the first tile that load_first_lap takes care of.
__device__ __forceinline__ int blocks_in_first_lap(const Arguments& args, const ClusterRole& role) {
  return args.has_first_wave ? min(args.plan.stages, role.blocks.end - role.blocks.begin) : 0;
}

// For one thread. The token scales of the first kChunkSlots chunks come too, if TMA loads them at all: asked
// for later, they would queue behind the whole lap.
template <class T>
__device__ __forceinline__ void load_first_lap(const Arguments& args, const TensorMaps& maps,
                                               const ClusterRole& role, const Tile& tile) {
  const Shared<T> shared{args.layout};
  Control& control = control_block();
  const Box tokens = token_box(args, maps, tile.row),
            weights = weight_box(args, maps, weight_row<T>(args, tile, 0));
  const auto load_stage = [&](int stage) {
    const Barrier& full = control.stage_full[stage];
    const Barrier& tokens_full = T::kQuantizes ? control.tokens_full[stage] : full;
    const int k = (role.blocks.begin + stage) * kBlockK;
    const auto load = [&](const Box& box, const Barrier& barrier, uint64_t hint, char* to) {
      load_box(*box.map, barrier, hint, to, k, box.row);
      return box.bytes;
    };
    int weight_bytes = load(weights, full, weight_hint(args), shared.weights(stage));
    int token_bytes = T::kPaired ? 0 : load(tokens, tokens_full, kKeepInL2, shared.tokens(stage));
    if (T::kHalves || args.plan.cluster_rows > 1) {
      weight_bytes += load(weight_box(args, maps, weight_row<T>(args, tile, T::kWeights / 2)), full,
                           weight_hint(args), shared.weights(stage) + T::kWeights / 2 * kBlockK);
    }
    if (T::kTokens >= 64 && !T::kPaired && args.plan.cluster_columns > 1) {
      token_bytes += load(token_box(args, maps, tile.row + T::kTokens / 2), full, kKeepInL2,
                          shared.tokens(stage) + T::kTokens / 2 * kBlockK);
    }
    expect_codes<T>(stage, token_bytes, weight_bytes);
  };

  wait_for_previous_kernel();
  load_stage(0);
  if (T::kTokens >= 64 && args.has_a_scales_map) {
#pragma unroll
    for (int chunk = 0; chunk < kChunkSlots; ++chunk) {
      const int block = role.blocks.begin + chunk * T::kChunkBlocks;
      if (block >= role.blocks.end) break;
      load_box(maps.a_scales, control.chunk_full[chunk], kKeepInL2, shared.token_scales(chunk), tile.row,
               block * T::kParts);
    }
  }
  control.inputs_ready.arrive();
#pragma unroll 1
  for (int stage = 1; stage < blocks_in_first_lap(args, role); ++stage) load_stage(stage);
}

}  // namespace fp8blk::sm90
