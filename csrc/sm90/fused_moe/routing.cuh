// Routing inside the fused experts' kernel. Every CTA comes to the same choices. A slot group is then all the
// slots that have one id, and the groups are in the order of their ids.
#pragma once

#include "moe/expert_ids.cuh"
#include "moe/route.cuh"
#include "sm90/fused_moe/shared_memory.cuh"

namespace fp8blk::sm90::fused_moe {

// The whole CTA calls, before its wait. Calls `after_wait()` once.
template <class F>
__device__ __forceinline__ void route_tokens(const Arguments& args, int warp, F after_wait) {
  constexpr int kWarps = kThreads / 32;
  const RouteParams& route = args.route;
  const Slots& slots = args.layer.slots;
  Choices& choices = header().choices;
  with_experts_per_lane<kMaxSelfRoutedExperts / 32>(route.experts, [&](auto per_lane) {
  // The first turn has no token. It brings the instructions into their cache while the logits are made.
#pragma unroll 1
    for (int token = warp - kWarps; token < route.tokens; token += kWarps) {
      const int id = choose_experts<decltype(per_lane)::value>(route, token);
      if (token < 0) {
        wait_for_previous_kernel(), after_wait();
      } else if (lane_index() < route.top_k) {
        const int slot = token * route.top_k + lane_index();
        const int expert = slots.expert_map.data != nullptr ? mapped_expert(slots, id) : id;
        choices.ids[slot] = id, choices.experts[slot] = expert;
        if (expert >= 0) atomicOr(&choices.chosen[id / 32], 1u << id % 32);
      }
    }
  });
  __syncthreads();
}

// The math warps write out the choices for the next kernel, while the first weights are on their way.
__device__ __forceinline__ void store_routes(const Arguments& args, int warp) {
  const RouteParams& route = args.route;
  const Choices& choices = header().choices;
#pragma unroll 1
  for (int token = blockIdx.x + warp * gridDim.x; token < route.tokens; token += kMathWarps * gridDim.x) {
    const int slot = token * route.top_k + lane_index();
    const bool has_slot = lane_index() < route.top_k;
    store_choices(route, token, has_slot ? choices.ids[slot] : -1);
    if (has_slot) args.layer.slots.rows[slot] = choices.experts[slot] >= 0 ? slot : -1;
    __threadfence();
  }
}

// A warp's index of the slot groups.
class ChosenGroups {
 public:
  __device__ __forceinline__ ChosenGroups() {
    word_ = header().choices.chosen[lane_index()], end_ = __popc(word_);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, end_, distance);
      if (lane_index() >= distance) end_ += earlier;
    }
  }

  __device__ __forceinline__ int count() const { return __shfl_sync(~0u, end_, 31); }

  // Lists a group's slots in `item`, and returns its expert and its number of rows.
  __device__ __forceinline__ int2 list(const RouteParams& route, int index, Item& item) const {
    const Choices& choices = header().choices;
    const int lane = lane_index(), owner = __popc(__ballot_sync(~0u, end_ <= index));
    const uint32_t word = __shfl_sync(~0u, word_, owner);
    const int later = __shfl_sync(~0u, end_, owner) - index;  // its own bit and those above
    const int id = 32 * owner + __popc(__ballot_sync(~0u, __popc(word >> lane) >= later)) - 1;
    int rows = 0, expert = -1;
#pragma unroll 1
    for (int slot = lane; slot - lane < route.tokens * route.top_k; slot += 32) {
      const bool is_member = slot < route.tokens * route.top_k && choices.ids[slot] == id;
      const uint32_t members = __ballot_sync(~0u, is_member);
      if (is_member)
        item.slots[rows + __popc(members << 1 << (31 - lane))] = slot, expert = choices.experts[slot];
      rows += __popc(members);
    }
    return {__reduce_max_sync(~0u, expert), rows};
  }

 private:
  uint32_t word_;
  int end_;  // groups in the words up to this lane's
};

}  // namespace fp8blk::sm90::fused_moe
