// The TMA warp: one of its threads fills the stages with codes.
#pragma once

#include "sm90/fp8_gemm/first_loads.cuh"

namespace fp8blk::sm90::fp8 {

// One operand's loads for a tile. When two CTAs need the same rows, each fetches half of them for both.
template <bool kShared>
struct CodeLoader {
  Box box;
  char* first_stage;
  int batch;
  uint16_t receivers;
  uint64_t hint;

  __device__ __forceinline__ void load(int stage_offset, const Barrier& full, int k) const {
    char* to = first_stage + stage_offset;
    if constexpr (kShared) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(box.map,
                                             reinterpret_cast<uint64_t*>(const_cast<Barrier*>(&full)),
                                             receivers, hint, to, k, box.row, batch);
    } else {
      load_box(*box.map, full, hint, to, k, box.row, batch);
    }
  }
};

// At decode this loop sets the pace, so the cluster's shape is a constant in it.
template <class T, bool kSharedTokens, bool kSharedWeights>
__device__ __forceinline__ void fill_stages(const Arguments& args, const TensorMaps& maps,
                                            const ClusterRole& role) {
  const Shared<T> shared{args.layout};
  Control& control = control_block();
  const Plan& plan = args.plan;
  const int down = kSharedWeights ? tile_grid<T>(args).rank_down(role.tile_rank) : 0;
  const int across = kSharedTokens ? tile_grid<T>(args).rank_across(role.tile_rank) : 0;
  const int token_share = across * (T::kTokens / 2), weight_share = down * (T::kWeights / 2);
  const bool streamed = T::kMayStream && args.params.token_flags != nullptr;

  int block = role.blocks.begin + blocks_in_first_lap(args, role);
  Cursor stage{blocks_in_first_lap(args, role) - 1}, chunk;
  stage.advance(plan.stages);
  bool started = args.has_first_wave;
  for (Cursor slot;; slot.advance(kTileSlots), block = role.blocks.begin) {
    slot.wait_full(control.tile_full);
    const Tile tile = control.tiles[slot.index];
    if (!tile.exists()) break;
    control.tile_free[slot.index].arrive();
    const CodeLoader<kSharedTokens> tokens{token_box(args, maps, tile.row + token_share),
                                           shared.tokens(0) + token_share * kBlockK, token_batch(args, tile),
                                           uint16_t((kSharedWeights ? 0b101 : 0b11) << down), kKeepInL2};
    const CodeLoader<kSharedWeights> weights{weight_box(args, maps, weight_row<T>(args, tile, weight_share)),
                                             shared.weights(0) + weight_share * kBlockK, tile.batch,
                                             uint16_t(0b11 << 2 * across), weight_hint(args)};
    int token_bytes = tokens.box.bytes, weight_bytes = weights.box.bytes;
    if (kSharedTokens) token_bytes += token_box(args, maps, tile.row + T::kTokens / 2 - token_share).bytes;
    const Box other_weights =
        weight_box(args, maps, weight_row<T>(args, tile, T::kWeights / 2 - weight_share));
    if (kSharedWeights || T::kHalves) weight_bytes += other_weights.bytes;
    const MTailSlice m_tail = m_tail_slice<T>(args, tile.row);
    wait_for_inputs(args);
#pragma unroll 1
    while (block < role.blocks.end) {
      int end = role.blocks.end;
      if (streamed) {
        chunk.wait_full(control.chunk_made), chunk.advance(kChunkSlots);
        end = min(block + T::kChunkBlocks, end);
      }
      if (!started) control.inputs_ready.arrive(), started = true;
#pragma unroll 1
      for (; block < end; ++block, stage.advance(plan.stages)) {
        const Barrier& full = control.stage_full[stage.index];
        stage.wait_free(control.stage_free);
        weights.load(stage.index * T::kCodeBytes, full, block * kBlockK);
        if constexpr (!T::kPaired)
          tokens.load(stage.index * T::kCodeBytes, T::kQuantizes ? control.tokens_full[stage.index] : full,
                      block * kBlockK);
        if constexpr (T::kHalves && !kSharedWeights) {
          load_box(*other_weights.map, full, weight_hint(args),
                   shared.weights(stage.index) + T::kWeights / 2 * kBlockK, block * kBlockK,
                   other_weights.row, tile.batch);
        }
        expect_codes<T>(stage.index, token_bytes + load_m_tail<T>(args, maps, m_tail, stage.index, block),
                        weight_bytes);
      }
    }
  }

  // Peers arrive on this CTA's barriers, so it must outlive their last arrivals.
  if constexpr (kSharedTokens || kSharedWeights) {
#pragma unroll 1
    for (int i = 0; i < plan.stages; ++i, stage.advance(plan.stages)) stage.wait_free(control.stage_free);
  }
}

template <class T>
__device__ __forceinline__ void load_codes(const Arguments& args, const TensorMaps& maps,
                                           const ClusterRole& role) {
  const FirstLap<T> first_lap(args, maps, first_tile<T>(args, role));
  arrive_in_cluster(args);
  meet_set_up_warps<kTmaWarp>();
  if (args.has_first_wave && cute::elect_one_sync()) first_lap.load(role);
  __syncwarp();
  meet_cluster(args);
  if (!cute::elect_one_sync()) return;
  const bool shared_tokens = T::kPaired || (T::kTokens >= 64 && args.plan.cluster_columns > 1);
  const bool shared_weights = !T::kPaired && args.plan.cluster_rows > 1;
  if (!shared_tokens && !shared_weights) {
    fill_stages<T, false, false>(args, maps, role);
  } else if (!shared_weights) {
    fill_stages<T, true, false>(args, maps, role);
  } else if (!shared_tokens) {
    fill_stages<T, false, true>(args, maps, role);
  } else {
    fill_stages<T, true, true>(args, maps, role);
  }
}

}  // namespace fp8blk::sm90::fp8
