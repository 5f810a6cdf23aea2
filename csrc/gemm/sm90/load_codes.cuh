// The TMA warp: one of its threads fills the stages with codes.
#pragma once

#include "common/launch.cuh"
#include "gemm/sm90/shared_memory.cuh"

namespace fp8blk::sm90 {

// One operand's loads for a tile. When two CTAs need the same rows, each fetches half of them for both.
template <bool kShared>
struct CodeLoader {
  const CUtensorMap* map;
  char* first_stage;
  int row, batch;
  uint16_t receivers;
  cute::TMA::CacheHintSm90 hint;

  __device__ __forceinline__ void load(int stage_offset, const Barrier& full, int k) const {
    auto* barrier = reinterpret_cast<uint64_t*>(const_cast<Barrier*>(&full));
    char* to = first_stage + stage_offset;
    if constexpr (kShared) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, receivers, uint64_t(hint), to, k, row, batch);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(map, barrier, uint64_t(hint), to, k, row, batch);
    }
  }
};

// At decode this loop sets the pace, so the cluster's shape is a constant in it.
template <class T, bool kSharedTokens, bool kSharedWeights>
__device__ __forceinline__ void load_codes_for_cluster(const Arguments& args, const ClusterRole& role) {
  using Hint = cute::TMA::CacheHintSm90;
  const Shared<T> shared{args.layout};
  Control& control = control_block();
  const Plan& plan = args.plan;
  const int down = kSharedWeights ? args.scheduler.rank_down(role.tile_rank) : 0;
  const int across = kSharedTokens ? args.scheduler.rank_across(role.tile_rank) : 0;
  const int token_share = across * (T::kTokens / 2), weight_share = down * (T::kWeights / 2);

  Cursor stage;
  bool first_tile = true;
  for (Cursor slot;; slot.advance(kTileSlots), first_tile = false) {
    slot.wait_full(control.tile_full);
    const Tile tile = control.tiles[slot.index];
    if (!tile.exists()) break;
    control.tile_free[slot.index].arrive();
    const CodeLoader<kSharedTokens> tokens{&args.a_map,
                                           shared.tokens(0) + token_share * kBlockK,
                                           tile.row + token_share,
                                           token_batch(args, tile),
                                           uint16_t((kSharedWeights ? 0b101 : 0b11) << down),
                                           Hint::EVICT_NORMAL};
    const CodeLoader<kSharedWeights> weights{&args.w_map,
                                             shared.weights(0) + weight_share * kBlockK,
                                             tile.column + weight_share,
                                             tile.batch,
                                             uint16_t(0b11 << 2 * across),
                                             plan.stream_weights ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL};
    wait_for_previous_kernel();
    if (first_tile) control.previous_kernel_done.arrive();
#pragma unroll 1
    for (int block = role.blocks.begin; block < role.blocks.end; ++block, stage.advance(plan.stages)) {
      const Barrier& full = control.stage_full[stage.index];
      const Barrier& tokens_full = T::kQuantizes ? control.tokens_full[stage.index] : full;
      stage.wait_free(control.stage_free);
      weights.load(stage.index * T::kCodeBytes, full, block * kBlockK);
      tokens.load(stage.index * T::kCodeBytes, tokens_full, block * kBlockK);
      if constexpr (T::kQuantizes) tokens_full.arrive_and_expect_tx(args.token_bytes);
      full.arrive_and_expect_tx(args.weight_bytes + (T::kQuantizes ? 0 : args.token_bytes));
    }
  }

  // Peers arrive on this CTA's barriers, so it must outlive their last arrivals.
  if constexpr (kSharedTokens || kSharedWeights) {
#pragma unroll 1
    for (int i = 0; i < plan.stages; ++i, stage.advance(plan.stages)) stage.wait_free(control.stage_free);
  }
}

template <class T>
__device__ __forceinline__ void load_codes(const Arguments& args, const ClusterRole& role) {
  if (!cute::elect_one_sync()) return;
  const bool shared_tokens = args.plan.cluster_columns > 1, shared_weights = args.plan.cluster_rows > 1;
  if (!shared_tokens && !shared_weights) {
    load_codes_for_cluster<T, false, false>(args, role);
  } else if (!shared_weights) {
    load_codes_for_cluster<T, true, false>(args, role);
  } else if (!shared_tokens) {
    load_codes_for_cluster<T, false, true>(args, role);
  } else {
    load_codes_for_cluster<T, true, true>(args, role);
  }
}

}  // namespace fp8blk::sm90
