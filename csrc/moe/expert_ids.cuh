// Reading which expert a slot chose.
#pragma once

#include "moe/moe.h"

namespace fp8blk {

__device__ __forceinline__ const char* id_address(const Slots& slots, unsigned slot) {
  return slots.ids.at(0, slot / slots.top_k, slot % slots.top_k);
}

// For an id that the map has, or -1.
__device__ __forceinline__ int mapped_expert(const Slots& slots, int id) {
  const int expert = id < 0 ? -1 : __ldcg(reinterpret_cast<const int*>(slots.expert_map.at(0, 0, id)));
  return expert >= 0 && expert < slots.experts ? expert : -1;
}

// An id that names no expert gives -1. All loads are issued before any is used.
template <int kCount>
__device__ __forceinline__ void load_experts(const Slots& slots, const char* const (&addresses)[kCount],
                                             int (&experts)[kCount]) {
  const bool maps = slots.expert_map.data != nullptr;
  const int known = maps ? slots.mapped_ids : slots.experts;
  const auto load = [&]<class Id>(Id) {
    Id ids[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) ids[i] = __ldcg(reinterpret_cast<const Id*>(addresses[i]));
#pragma unroll
    for (int i = 0; i < kCount; ++i) experts[i] = ids[i] >= 0 && ids[i] < known ? int(ids[i]) : -1;
  };
  slots.ids.element == Element::kInt32 ? load(int32_t{}) : load(int64_t{});
  if (!maps) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) experts[i] = mapped_expert(slots, experts[i]);
}

}  // namespace fp8blk
