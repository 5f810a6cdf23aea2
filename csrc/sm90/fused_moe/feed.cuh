// The warps that fill the fused experts' stages.
#pragma once

#include "common/elements.cuh"
#include "common/global_memory.cuh"
#include "sm90/fused_moe/routing.cuh"

namespace fp8blk::sm90::fused_moe {

// The answer is in lane 0.
__device__ __forceinline__ int claim_item(const Arguments& args) {
  return lane_index() == 0 ? atomicAdd(&args.agenda->next_item, 1) : 0;
}

__device__ __forceinline__ void load_weights(const Arguments& args, const Phase& phase, int expert, int tile,
                                             int block, int stage, const Barrier& full, uint64_t hint) {
  const int row = tile * phase.tile_step;
  char* to = stage_codes(args, stage);
  load_box(phase.weights, full, hint, to, block * kBlockK, row, expert);
  load_box(phase.weights, full, hint, to + kHalfBytes, block * kBlockK, row + phase.half_step, expert);
  full.arrive_and_expect_tx(2 * kHalfBytes);
}

// The stages that are filled for a CTA's first item before the routing is known.
__device__ __forceinline__ int guessed_stages(const Arguments& args, int claimed) {
  return claimed < args.guessed_items ? min(kStages, args.phases[kUp].blocks) : 0;
}

// Takes a slot group's index for its expert, which is right unless an earlier expert has several groups. All
// that came before the router's kernel has ended by now, so the weights are final. The stages are filled one
// after the other: all at once would hold up the routing.
__device__ __forceinline__ void load_guessed_weights(const Arguments& args, int claimed) {
  const Phase& up = args.phases[kUp];
  const int expert = up.by_tiles.divide(claimed);
  if (lane_index() == 0) {
#pragma unroll 1
    for (int block = 0; block < guessed_stages(args, claimed); ++block) {
      if (block > 0) wait(header().guess_full[block - 1], 0);
      load_weights(args, up, expert, claimed - expert * up.tiles, block, block, header().guess_full[block],
                   kDropFromL2);
    }
  }
  __syncwarp();
}

__device__ __forceinline__ void claim_items_and_load_weights(const Arguments& args, bool routes,
                                                             int claimed) {
  Header& shared = header();
  const ChosenGroups chosen;
  const int lane = lane_index(), slot_groups = routes ? chosen.count() : __ldcg(&args.agenda->slot_groups),
            up_tiles = args.phases[kUp].tiles;
  Cursor slot, stage;
  for (bool first = true;; first = false, claimed = claim_item(args)) {
    int index = __shfl_sync(~0u, claimed, 0), guessed = first ? guessed_stages(args, index) : 0;
    const int phase_index = index < slot_groups * up_tiles ? kUp : kDown;
    const Phase& phase = args.phases[phase_index];
    if (phase_index == kDown) index -= slot_groups * up_tiles;
    const int group_index = phase.by_tiles.divide(index), tile = index - group_index * phase.tiles;
    Item& item = shared.items[slot.index];
    if (group_index >= slot_groups) {
      slot.wait_free(shared.item_free);
      if (lane == 0) item.phase = kDone;
      return warp_arrive(shared.item_full[slot.index]);
    }

    SlotGroup& slot_group = args.agenda->slot_group(group_index);
    int expert, rows, has_siblings = false;
    if (routes) {
      slot.wait_free(shared.item_free);
      const int2 listed = chosen.list(args.route, group_index, item);
      expert = listed.x, rows = listed.y;
    } else {
      expert = __ldcg(&slot_group.expert), rows = __ldcg(&slot_group.rows);
      has_siblings = __ldcg(&slot_group.has_siblings);
      const int slots[] = {__ldcg(slot_group.slots + lane), __ldcg(slot_group.slots + 32 + lane)};
      if (rows == 0 || expert != group_index) {
#pragma unroll 1
        for (; guessed > 0; --guessed) wait(shared.guess_full[guessed - 1], 0);
      }
      if (rows == 0) continue;
      slot.wait_free(shared.item_free);
      item.slots[lane] = slots[0], item.slots[32 + lane] = slots[1];
    }
    if (lane == 0)
      item.phase = phase_index, item.slot_group = group_index, item.expert = expert, item.rows = rows,
      item.tile = tile;
    warp_arrive(shared.item_full[slot.index]), slot.advance(kItemSlots);

    if (lane == 0) {
      // Where the first product leaves SMs over, their weights would only hold up those that are needed
      // sooner.
      if (first && phase_index == kDown) wait_for_count(slot_group.requested, up_tiles);
      const uint64_t hint = has_siblings ? kKeepInL2 : kDropFromL2;
#pragma unroll 1
      for (int block = 0; block < guessed; ++block, stage.advance(kStages))
        wait(shared.guess_full[block], 0), shared.stage_full[block].arrive();
#pragma unroll 1
      for (int block = guessed; block < phase.blocks; ++block, stage.advance(kStages)) {
        stage.wait_free(shared.stage_free);
        load_weights(args, phase, expert, tile, block, stage.index, shared.stage_full[stage.index], hint);
      }
      if (phase_index == kUp) atomicAdd(&slot_group.requested, 1);
    }
    __syncwarp();
  }
}

// Each lane holds the scales of one K block in 32.
__device__ __forceinline__ void load_weight_scales(const Arguments& args) {
  Header& shared = header();
  Cursor stage;
  for_each_item([&](const Item& item) {
    const Phase& phase = args.phases[item.phase];
    const View& scales = phase.weight_scales;
    const char* rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(item.tile * phase.tile_step + half * phase.half_step, phase.n - 1);
      rows[half] = scales.row(item.expert, phase.by_block_n.divide(row));
    }
#pragma unroll 1
    for (int first = 0; first < phase.blocks; first += 32) {
      const int64_t offset = scales.scale_offset(min(first + lane_index(), phase.blocks - 1));
      uint32_t bits[2];
      with_bits_type(scales.element, [&]<class Bits>(Bits) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          bits[half] = __ldcg(reinterpret_cast<const Bits*>(rows[half] + offset));
      });
      const float2 own{bits_to_float(bits[0], scales.element), bits_to_float(bits[1], scales.element)};
#pragma unroll 1
      for (int i = 0; i < min(phase.blocks - first, 32); ++i, stage.advance(kStages)) {
        stage.wait_free(shared.stage_free);
        if (lane_index() == i) *reinterpret_cast<float2*>(shared.scales[stage.index].weights) = own;
        warp_arrive(shared.stage_full[stage.index]);
      }
    }
  });
}

// Without plain blocks the math warps load the weights' scales, and this warp only brings the first ones
// near.
__device__ __forceinline__ void prefetch_weight_scales(const Arguments& args) {
  for_each_item([&](const Item& item) {
#pragma unroll 1
    for (int warp = 0; warp < kMathWarps; ++warp)
      prefetch_to_l2(scales_of_lane(args.phases[item.phase], item, warp));
  });
}

// Copies a slot group's rows from where they lie, into the swizzle that TMA would give them. A stage's other
// rows keep stale bytes, which reach no stored result.
__device__ __forceinline__ void gather_tokens(const Arguments& args, int parts, int thread) {
  constexpr int kChunks = kBlockK / 16, kRowsAtOnce = kGatherThreads / kChunks,
                kCopies = kMaxGroupSlots / kRowsAtOnce;
  Header& shared = header();
  const int chunk = thread % kChunks, first_row = thread / kChunks;
  const uint32_t first_to = cute::cast_smem_ptr_to_uint(stage_codes(args, 0)) + 2 * kHalfBytes +
                            first_row * kBlockK + (chunk ^ first_row) * 16;
  Cursor stage;
  for_each_item([&](const Item& item) {
    const Phase& phase = args.phases[item.phase];
    const int rows = item.rows;
    const auto source_row = [&](int row) {
      return phase.slots_in_row.divide(item.slots[min(row, rows - 1)]);
    };
    uint32_t offsets[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      offsets[i] = source_row(first_row + i * kRowsAtOnce) * uint32_t(phase.codes.row_stride);
    const char *codes = phase.codes.data + chunk * 16, *scale = phase.scales.row(0, source_row(thread));
    if (item.phase == kDown)
      wait_for_count(args.agenda->slot_group(item.slot_group).activated, rows * phase.blocks);
#pragma unroll 1
    for (int block = 0; block < phase.blocks; ++block, codes += kBlockK) {
      const uint32_t to = first_to + stage.index * args.stage_bytes;
      stage.wait_free(shared.stage_free);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (first_row + i * kRowsAtOnce >= rows) break;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + i * kRowsAtOnce * kBlockK),
                     "l"(codes + offsets[i])
                     : "memory");
      }
#pragma unroll 1
      for (int part = 0; part < parts && thread < rows; ++part, scale += sizeof(float)) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                         cute::cast_smem_ptr_to_uint(shared.scales[stage.index].tokens[part] + thread)),
                     "l"(scale)
                     : "memory");
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                       cute::cast_smem_ptr_to_uint(&shared.stage_full[stage.index]))
                   : "memory");
      stage.advance(kStages);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace fp8blk::sm90::fused_moe
