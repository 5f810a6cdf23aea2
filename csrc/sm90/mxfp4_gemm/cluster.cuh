// Setting up barriers, and reaching those of the other CTAs of a cluster.
#pragma once

#include "sm90/common/tma.cuh"

namespace fp8blk::sm90::mxfp4 {

// One thread calls. Lanes that set up one barrier each would take turns, with a fence in each.
template <int kCount>
__device__ __forceinline__ void init_all(const Barrier (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (const Barrier& barrier : barriers) barrier.init(arrivals);
}

__device__ __forceinline__ int pair_rank() { return blockIdx.x % 2; }

// The address of the CTA `rank`'s copy of what is at `own`.
__device__ __forceinline__ uint32_t address_in(int rank, const void* own) {
  return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), rank);
}

// Predicated for the same reason as warp_arrive.
__device__ __forceinline__ void arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(int{condition})
      : "memory");
}

// These write, and count their bytes on a barrier of the same CTA.
__device__ __forceinline__ void send(uint32_t word, uint32_t to, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to),
               "r"(barrier), "r"(word)
               : "memory");
}
__device__ __forceinline__ void send(uint4 words, uint32_t to, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          to),
      "r"(barrier), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

}  // namespace fp8blk::sm90::mxfp4
