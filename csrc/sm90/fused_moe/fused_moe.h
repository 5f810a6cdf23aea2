// Both products of a layer whose experts have few rows each, and the activation between them, in one sm90
// kernel. Such a layer takes as long as reading its weights, and that stream then never pauses.
#pragma once

#include "moe/moe.h"
#include "moe/route.h"
#include "sm90/common/hardware.h"

namespace fp8blk::sm90::fused_moe {

constexpr int kMaxSlots = 1 << 16;
constexpr int kMaxGroupSlots = 64;
constexpr int kTileRows = 256;  // of a weight

// Slots that chose the same expert, and share a pass over its weights.
struct alignas(16) SlotGroup {
  int expert, rows;
  int has_siblings;  // other slot groups read the same weights
  int requested;     // tiles of the first product whose weights are all on their way
  int unscaled;      // tiles of it that wait in Params::unscaled
  int activated;     // groups of activations that have been stored, over all rows
  int slots[kMaxGroupSlots];
};

struct alignas(16) Agenda {
  int slot_groups;
  int next_item;

  // They follow it in memory.
  FP8BLK_HOST_DEVICE SlotGroup& slot_group(int index) {
    return reinterpret_cast<SlotGroup*>(this + 1)[index];
  }
};

constexpr int group_slots(int tokens) { return tokens <= 16 ? 16 : tokens <= 32 ? 32 : kMaxGroupSlots; }

inline int most_groups(const Slots& slots) {
  const int count = slots.tokens * slots.top_k;
  return least(count, greatest(slots.experts, slots.mapped_ids) + count / group_slots(slots.tokens));
}

inline int64_t agenda_bytes(const Slots& slots) {
  return sizeof(Agenda) + most_groups(slots) * sizeof(SlotGroup);
}

// A row of scales fills whole lines of L1, so that no reader caches a neighbour that is yet to be written.
constexpr int kScaleRowMultiple = 32;

// Promotions in a K block. They are those of the GEMM, so that both give the same bits.
constexpr int kMaxParts = 4;
inline int parts_of(const GemmShape& shape) { return greatest(kBlockK / shape.block_k, 1); }

// Whether the tokens' one group is wider than a tile of activations.
inline bool has_whole_rows(const GemmShape& shape) { return shape.block_k > kBlockK; }

// Whether a tile's half has one scale in a K block, and its tokens have groups of that width.
inline bool has_plain_blocks(const GemmShape& up, const GemmShape& down) {
  return up.block_k == kBlockK && down.block_k == kBlockK && up.block_n % kBlockK == 0 &&
         down.block_n % kBlockK == 0 && down.k % kBlockK == 0;
}

// With few tokens each CTA can route them all, sooner than it could read what another kernel found.
constexpr int kMaxSelfRoutedTokens = 32, kMaxSelfRoutedSlots = 512, kMaxSelfRoutedExperts = 512;

inline bool routes_itself(const RouteParams& route) {
  return route.tokens <= kMaxSelfRoutedTokens && route.tokens * route.top_k <= kMaxSelfRoutedSlots;
}

// With more, one cluster routes and sorts them, a token for each warp.
constexpr int kMaxTokensOfRoutingCta = 24;

constexpr int kPrefetchBytesOfCta = 1 << 20;

// H and I are multiples of 16, bk is 32, 64, 128 or a whole row, and x has aligned rows of bf16 or fp16.
struct Params {
  Layer layer;  // a live slot's row is its own index
  // The first has a row of `a` for each token and the second for each slot, in whole K blocks. Their fp32
  // `a_scales` lie in dense rows, with one for each promotion. Only the second has an `out`, of x's type.
  GemmParams up, down;
  View unscaled;  // if the second has whole rows: its `a` in fp32, while their scales are unknown
  Agenda* agenda;
  const Router* router;  // optional; needs plain blocks, operands that suit the tensor cores, and routing
                         // weights on the outputs
  int sms, largest_cluster;

  int up_tiles() const { return ceil_div(up.shape.n, kTileRows); }
  // Where a cluster routes, and nearly every expert will be chosen, the first experts get a slot group even
  // if they have no slots. Their tiles of the first product are then known before the routing is.
  int guessed_experts() const {
    const Slots& slots = layer.slots;
    const bool pays = router != nullptr && !routes_itself(router->route) &&
                      slots.expert_map.data == nullptr && slots.tokens * slots.top_k >= 3 * slots.experts;
    return pays ? least(ceil_div(sms, up_tiles()), slots.experts) : 0;
  }
  // Where most experts will be chosen, these CTAs pull the first ones' weights into L2 beside the router. One
  // SM in eight asks for them about as fast as DRAM delivers. With more, the router's loads would queue up.
  int prefetching_ctas() const {
    const RouteParams& route = router->route;
    const int64_t expert_bytes = int64_t{up.shape.n} * up.shape.k;
    const bool is_packed = up.w.row_stride == up.shape.k && up.w.batch_stride == expert_bytes;
    if (!is_packed || route.tokens * route.top_k < 2 * route.experts) return 0;
    return least<int64_t>(sms / 8, up.shape.batches * expert_bytes / kPrefetchBytesOfCta);
  }
};

// Two launches, or three if a cluster routes. No later kernel starts before the slots' ids, weights and rows
// are final.
void launch_experts(const Params& params, cudaStream_t stream);

}  // namespace fp8blk::sm90::fused_moe
