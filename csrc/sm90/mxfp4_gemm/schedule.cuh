// The scheduling warp: finds the CTA's items, hands them to the other warps, and loads their weights.
#pragma once

#include "sm90/common/batch_index.cuh"
#include "sm90/mxfp4_gemm/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4 {

template <class T>
class ItemWriter {
 public:
  // `item` lacks its K blocks.
  __device__ __forceinline__ void start(const Phase& phase, Item item) {
    auto& shared = T::shared();
    item.first_block = split_point(phase.blocks, phase.by_splits, item.part);
    const int end = uniform(split_point(phase.blocks, phase.by_splits, item.part + 1));
    item.blocks = end - item.first_block;
    hand_out(item);
    const uint64_t hint = uniform(item.shares_weights) || phase.keeps_weights ? kKeepInL2 : kDropFromL2;
    const int column = uniform(item.column), batch = uniform(item.weight_batch);
#pragma unroll 1
    for (int block = uniform(item.first_block); block < end; ++block, stage_.advance(T::kStages)) {
      const Barrier& full = shared.stage_full[stage_.index];
      wait_for_window();
      stage_.wait_free(shared.stage_free);
      if (cute::elect_one_sync()) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          load_box(phase.weight_map, full, hint,
                   shared.stages[stage_.index].weights + half * T::kHalfRows * kWeightBlockBytes,
                   block * kWeightBlockBytes, column + half * phase.half_step, batch);
        }
        full.arrive_and_expect_tx(sizeof(T::Stage::weights));
      }
      __syncwarp();
    }
  }

  // Until the other warps are done with the last item.
  __device__ __forceinline__ void drain() const {
    wait(T::shared().item_free[(slot_.index + kItemSlots - 1) % kItemSlots],
         slot_.phase ^ (slot_.index == 0));
  }

  __device__ __forceinline__ void finish() { hand_out({kDone}); }

 private:
  // An SM's loads come back in about their order, so an item's exponents and tokens would queue behind a
  // whole ring of weights. Both windows are even, since L2 fetches two K blocks of a weight at a time.
  static constexpr int kFirstWindow = 2, kWindow = 4;
  static_assert(kWindow <= T::kStages);

  __device__ __forceinline__ void wait_for_window() {
    if (on_their_way_ < window_) {
      ++on_their_way_;
      return;
    }
    oldest_.wait_full(T::shared().stage_full), oldest_.advance(T::kStages);
    window_ = kWindow;
  }

  __device__ __forceinline__ void hand_out(const Item& item) {
    auto& shared = T::shared();
    slot_.wait_free(shared.item_free);
    if (lane_index() == 0) shared.items[slot_.index] = item;
    warp_arrive(shared.item_full[slot_.index]);
    slot_.advance(kItemSlots);
  }

  Cursor slot_, stage_, oldest_;
  int on_their_way_ = 0, window_ = kFirstWindow;  // in K blocks
};

// The CTAs take the tiles in turn. A split tile's parts lie in neighbouring CTAs, so the last part, which
// waits for the others, starts after them.
template <class T>
__device__ __forceinline__ void schedule_product(const Arguments& args) {
  const Phase& phase = args.phases[kFirst];
  const TileScheduler& scheduler = args.scheduler;
  const int first_tile = phase.by_splits.divide(blockIdx.x), part = blockIdx.x - first_tile * phase.splits;
  if (args.dense_tiles == 0) __threadfence();  // drops what L1 holds of old rows
  const BatchIndex batches(scheduler, args.dense_tiles == 0);
  ItemWriter<T> writer;
#pragma unroll 1
  for (int64_t index = first_tile;; index += gridDim.x) {
    if (args.dense_tiles > 0 && index >= args.dense_tiles) break;
    const Tile tile =
        args.dense_tiles > 0 ? scheduler.locate_dense(index, 0) : batches.find(scheduler, index, 0);
    if (!tile.exists()) break;
    const int rows = tile.row_end - tile.row;
    const bool shares_weights = rows > args.tile_rows || (args.has_token_batches && tile.row > 0);
    writer.start(phase, {kFirst, tile.batch, args.has_token_batches ? tile.batch : 0, tile.row,
                         min(rows, args.tile_rows), tile.column, 0, 0, part, first_tile, 0, shares_weights});
  }
  writer.finish();
}

// The CTAs claim every slot group's tiles of the first product, and then those of the second. An item waits
// only for earlier ones, which running CTAs hold, so the kernel needs no particular number of SMs.
template <class T>
__device__ __forceinline__ void schedule_experts(const Arguments& args) {
  const Agenda& agenda = args.agenda;
  wait_for_previous_kernel();
  const int slot_groups = __ldcg(agenda.counts);
  const auto* groups = reinterpret_cast<const int4*>(agenda.slot_groups);
  // With few tokens the first few come along with the count, which saves the first claim a trip to L2.
  const int4 early = __ldcg(groups + min(lane_index(), args.most_slot_groups - 1));
  ItemWriter<T> writer;
  while (true) {
    int claim = uniform(lane_index() == 0 ? atomicAdd(agenda.counts + 1, 1) : 0);
    const int first_claims = slot_groups * args.phases[kFirst].claims;
    const int phase_index = claim < first_claims ? kFirst : kSecond;
    const Phase& phase = args.phases[phase_index];
    if (phase_index == kSecond) claim -= first_claims;
    const int index = phase.by_claims.divide(claim);
    if (index >= slot_groups) break;
    const auto from_lane = [&](int value) { return __shfl_sync(~0u, value, index); };
    const auto group =
        std::bit_cast<SlotGroup>(T::kGathers && index < 32 ? int4{from_lane(early.x), from_lane(early.y),
                                                                  from_lane(early.z), from_lane(early.w)}
                                                           : __ldcg(groups + index));
    claim -= index * phase.claims;
    const int run = phase.by_splits.divide(claim), part = claim - run * phase.splits;
    const int begin = run * phase.tiles_in_claim, end = min(begin + phase.tiles_in_claim, phase.tiles);
#pragma unroll 1
    for (int tile = begin; tile < end; ++tile) {
      writer.start(phase, {phase_index, group.expert, 0, group.first_row, group.rows, tile * phase.tile_step,
                           0, 0, part, index * phase.tiles + tile, index, group.has_siblings});
    }
    if (phase.has_few_claims) writer.drain();
  }
  writer.finish();
}

}  // namespace fp8blk::sm90::mxfp4
