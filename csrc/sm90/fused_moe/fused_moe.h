// Both products of a layer whose experts have few rows each, and the activation between them, in one sm90
// kernel. Such a layer takes as long as reading its weights, and that stream then never pauses.
#pragma once

#include "moe/moe.h"
#include "sm90/common/hardware.h"

namespace fp8blk::sm90::fused_moe {

constexpr int kMaxSlots = 1 << 15;  // one CTA sorts them
constexpr int kMaxGroupSlots = 64;

// Slots that chose the same expert, and share a pass over its weights.
struct alignas(16) SlotGroup {
  int expert, rows;
  int has_siblings;  // other slot groups read the same weights
  int requested;     // tiles of the first product whose weights are all on their way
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
  return least(count, slots.experts + count / group_slots(slots.tokens));
}

inline int64_t agenda_bytes(const Slots& slots) {
  return sizeof(Agenda) + most_groups(slots) * sizeof(SlotGroup);
}

// A row of scales fills whole lines of L1, so that no reader caches a neighbour that is yet to be written.
constexpr int kScaleRowMultiple = 32;

// Sizes and blocks are multiples of 128, bk is 128, and `x` has aligned rows of bf16 or fp16.
struct Params {
  Slots slots;  // a live slot's row is its own index
  View x;
  // The first has a row of `a` for each token and the second for each slot. Their fp32 `a_scales` lie in
  // dense rows. Only the second has an `out`, of x's type.
  GemmParams up, down;
  Agenda* agenda;
  Activation activation;
  bool weight_on_input;
  int sms;
};

// Two launches. No later kernel starts before slots.rows is final.
void launch_experts(const Params& params, cudaStream_t stream);

}  // namespace fp8blk::sm90::fused_moe
