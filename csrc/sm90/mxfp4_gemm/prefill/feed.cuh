// The warps that find the items and load their codes, exponents and tokens.
#pragma once

#include "sm90/mxfp4_gemm/prefill/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::prefill {

// Dense tiles cost the same, and the pairs take them in turn. The others are claimed.
__device__ __forceinline__ Item find_item(const Arguments& args, int& dense_index) {
  while (args.row_tiles == nullptr) {
    if (dense_index >= args.dense_items) return {};
    const Tile tile = args.scheduler.locate_dense(dense_index, 0);
    const Item item{tile.batch, tile.row, min(args.m - tile.row, args.tile_rows), tile.column};
    dense_index += gridDim.x / 2;
    if (args.redo == nullptr || args.redo[1 + item.column / (2 * kWeights)]) return item;
  }
  const int listed = __ldcg(args.listed);
  const int claim = uniform(lane_index() == 0 ? atomicAdd(args.claims, 1) : 0);
  const int index = args.by_items_across.divide(claim);
  if (index >= listed) return {};
  const int4 tile = __ldcg(reinterpret_cast<const int4*>(args.row_tiles + index));
  return {tile.x, tile.y, tile.z, (claim - index * args.items_across) * 2 * kWeights};
}

// The first CTA of the pair finds an item once the last one's loads are out.
template <class T>
__device__ __forceinline__ void schedule_and_load_codes(const Arguments& args) {
  auto& shared = T::shared();
  int round = 0, dense_index = blockIdx.x / 2;
  const auto hand_out = [&] {
    if (pair_rank() > 0) return;
    const Cursor slot{round % kItemSlots, uint32_t(round / kItemSlots % 2)};
    const Item item = find_item(args, dense_index);
    ++round;
    slot.wait_free(shared.item_free);
    if (const int rank = lane_index(); rank < 2) {
      const Barrier& full = shared.item_full[slot.index];
      full.arrive_and_expect_tx(sizeof(Item), rank);
      send(std::bit_cast<uint4>(item), address_in(rank, &shared.items[slot.index]), address_in(rank, &full));
    }
    __syncwarp();
  };
  hand_out();
  Cursor stage;
  for_each_item<T>([&](const Item& item) {
    const int column = uniform(own_column(item)), batch = uniform(item.batch);
    const int64_t tile = int64_t{batch} * args.tiles_across + column / kWeights;
    const ExponentRecord* records = args.records + tile * args.blocks;
#pragma unroll 1
    for (int block = 0; block < args.blocks; ++block, stage.advance(T::kCodeStages)) {
      Barrier& full = shared.codes_full[stage.index];
      stage.wait_free(shared.codes_free);
      if (cute::elect_one_sync()) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          load_box(args.weight_map, full, kKeepInL2,
                   shared.codes[stage.index] + half * kHalfRows * kWeightBlockBytes,
                   block * kWeightBlockBytes, column + half * kHalfRows, batch);
        }
        cute::SM90_BULK_COPY_G2S::copy(records + block, reinterpret_cast<uint64_t*>(&full),
                                       &shared.records[stage.index], sizeof(ExponentRecord));
        full.arrive_and_expect_tx(sizeof(shared.codes[0]) + sizeof(ExponentRecord));
      }
      __syncwarp();
    }
    hand_out();
  });
}

// Each CTA loads every other slab, for both. Rows past the tile's own reach no stored result.
template <class T>
__device__ __forceinline__ void load_tokens(const Arguments& args) {
  auto& shared = T::shared();
  Cursor stage;
  for_each_item<T>([&](const Item& item) {
    const int row = uniform(item.row), rows = uniform(item.rows), batch = uniform(token_batch(args, item));
    const int scale_bytes = round_up(row % kScaleRun + rows, kScaleRun) * 4;
    const int bytes = round_up(rows, kSlabRows) * kBlockK + scale_bytes;
    const char* scales = args.token_scales.row(batch, row - row % kScaleRun);
#pragma unroll 1
    for (int block = 0; block < args.blocks; ++block, stage.advance(T::kTokenStages)) {
      auto* full = reinterpret_cast<uint64_t*>(&shared.tokens_full[stage.index]);
      stage.wait_free(shared.tokens_free);
      if (cute::elect_one_sync()) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int top = (2 * i + pair_rank()) * kSlabRows;
          if (top >= rows) break;
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&args.token_map, full, 0b11, kKeepInL2,
                                                 shared.tokens[stage.index] + top * kBlockK, block * kBlockK,
                                                 row + top, batch);
        }
        cute::SM90_BULK_COPY_G2S::copy(scales, full, shared.token_scales[stage.index], scale_bytes);
        shared.tokens_full[stage.index].arrive_and_expect_tx(bytes);
      }
      __syncwarp();
      scales += args.token_scales.column_stride;
    }
  });
}

}  // namespace fp8blk::sm90::mxfp4::prefill
