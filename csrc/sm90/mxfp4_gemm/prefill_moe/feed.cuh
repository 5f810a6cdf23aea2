// The loading warp. Each CTA loads its own weights, and half of the tokens for both.
#pragma once

#include "common/global_memory.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

__device__ __forceinline__ void load_bytes(const void* from, const Barrier& full, void* to, int bytes) {
  cute::SM90_BULK_COPY_G2S::copy(from, reinterpret_cast<uint64_t*>(const_cast<Barrier*>(&full)), to, bytes);
}

__device__ __forceinline__ void load_for_pair(const char* from, const Barrier& full, char* to, int bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
      "l"(from), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(&full)), "h"(uint16_t{0b11})
      : "memory");
}

// Rows past a tile's own hold anything, and reach no result that is used. Each instruction here takes a turn
// from the math warps, so the loop over K only adds to its addresses.
template <bool kGathers>
__device__ __forceinline__ void load_tile(const Arguments& args, const Item& item, const Phase& phase,
                                          int tile, Cursor& cursor) {
  const int expert = uniform<int>(item.expert), rows = uniform<int>(item.rows), row = uniform(item.row);
  const bool is_up = phase.tiling.inner > 0, gathers = kGathers && is_up;
  const int half_bytes = ceil_div(rows, 2) * kBlockK, scale_bytes = round_up(rows, kRowMultiple) * 4;
  const int bytes = sizeof(Stage::codes) + kExponentsBytes + scale_bytes + (gathers ? 0 : 2 * half_bytes);
  const int first_weight = is_up ? pair_rank() * Tiling::kGatedRun : tile * kWeights;
  const int first_group = is_up ? tile / 2 * (kBlockK / kGroup) : 0;
  const char* record =
      phase.records + (int64_t{expert} * 2 * phase.tiling.across + tile) * record_bytes(phase.blocks);
  const char* tokens = phase.tokens.codes + int64_t{row} * kBlockK + pair_rank() * half_bytes;
  const float* scales = phase.tokens.scales + row;
  if (gathers) meet_feeding_warps();
  if (!is_up) fence_for_tma_loads();  // plain stores wrote the tokens
  cursor.wait_free(shared().stage_free);
  if (cute::elect_one_sync()) {
    const Barrier& full = shared().stage_full[cursor.index];
    full.expect_transaction(kTopsBytes);
    load_bytes(record, full, stage_at(args, cursor.index).tops, kTopsBytes);
  }
  __syncwarp();
  record += kTopsBytes;
  const int64_t token_step = int64_t{phase.tokens.rows} * kBlockK, scale_step = phase.tokens.rows;
#pragma unroll 1
  for (int column = 0, end = phase.blocks * kWeightBlockBytes; column < end; column += kWeightBlockBytes) {
    Barrier& full = shared().stage_full[cursor.index];
    Stage& stage = stage_at(args, cursor.index);
    cursor.wait_free(shared().stage_free);
    if (cute::elect_one_sync()) {
      cute::SM90_TMA_LOAD_5D::copy(&phase.weight_map, reinterpret_cast<uint64_t*>(&full), kKeepInL2,
                                   stage.codes, column, first_weight, first_group, 0, expert);
      if (!gathers) load_for_pair(tokens, full, stage.rows() + pair_rank() * half_bytes, half_bytes);
      load_bytes(record, full, stage.exponents, kExponentsBytes);
      load_bytes(scales, full, stage.scales, scale_bytes);
      full.arrive_and_expect_tx(bytes);
      if (kGathers && !gathers) arrive_many(address_in(pair_rank(), &full), kGatheringWarps);
    }
    __syncwarp();
    record += kExponentsBytes, tokens += token_step, scales += scale_step;
    cursor.advance(args.stages);
  }
#pragma unroll 1
  for (int slab = 0; slab < 2; ++slab, cursor.advance(args.stages)) {
    cursor.wait_free(shared().stage_free);
    if (cute::elect_one_sync())
      arrive_many(address_in(pair_rank(), &shared().stage_full[cursor.index]), kStageArrivals<kGathers>);
    __syncwarp();
  }
}

template <bool kGathers>
__device__ __forceinline__ void load_tiles(const Arguments& args) {
  Cursor cursor;
  for_each_tile(args, [&](const Item& item, const Phase& phase, int tile) {
    load_tile<kGathers>(args, item, phase, tile, cursor);
  });
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
