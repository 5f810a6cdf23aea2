// Barriers in shared memory, and rings of buffers that they guard.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

namespace fp8blk::sm90 {

// A kernel's dynamic shared memory, aligned for the 128-byte swizzle.
extern __shared__ __align__(1024) char shared_bytes[];

using Barrier = cutlass::arch::ClusterTransactionBarrier;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// Sleeps until the phase ends. CUTLASS's wait spins, which takes issue slots from the math warps.
__device__ __forceinline__ void wait(uint32_t barrier_address, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000; @!done "
      "bra AGAIN; }" ::"r"(barrier_address),
      "r"(phase)
      : "memory");
}
__device__ __forceinline__ void wait(const Barrier& barrier, uint32_t phase) {
  wait(cute::cast_smem_ptr_to_uint(&barrier), phase);
}

// A place in a ring of buffers. `phase` flips with each lap.
struct Cursor {
  int index = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance(int ring_size) {
    if (++index == ring_size) index = 0, phase ^= 1;
  }
  __device__ __forceinline__ void wait_full(const Barrier* full) const { wait(full[index], phase); }
  // Passes at once in the first lap.
  __device__ __forceinline__ void wait_free(const Barrier* free) const { wait(free[index], phase ^ 1); }
};

// One arrival for the warp, after all that its lanes have done so far.
__device__ __forceinline__ void warp_arrive(uint32_t barrier_address) {
  __syncwarp();
  // Predicated: after a branch, ptxas may no longer see that the warp is converged, and keep wgmma's
  // descriptors out of the uniform registers.
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                   barrier_address),
               "r"(lane_index())
               : "memory");
}
__device__ __forceinline__ void warp_arrive(const Barrier& barrier) {
  warp_arrive(cute::cast_smem_ptr_to_uint(&barrier));
}

// Frees a buffer that the warp has read; `loaded` depends on every load from it that may still be under way.
// An arrival overtakes such loads, and wgmma can hold them up until a copy has refilled the buffer. So the
// choice of lane 0 is made to depend on them, in a way that ptxas cannot see through.
__device__ __forceinline__ void warp_arrive_after(uint32_t loaded, uint32_t barrier_address) {
  __syncwarp();
  const uint32_t one = __ballot_sync(~0u, (loaded | (lane_index() ^ 1)) != 0) & 1;  // lane 0 always votes
  asm volatile("{ .reg .pred p; setp.lt.u32 p, %1, %2; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                   barrier_address),
               "r"(lane_index()), "r"(one)
               : "memory");
}
__device__ __forceinline__ void warp_arrive_after(uint32_t loaded, const Barrier& barrier) {
  warp_arrive_after(loaded, cute::cast_smem_ptr_to_uint(&barrier));
}

// Hides a value's origin. What depends on it is then computed where it is used, instead of being hoisted out
// of the loops around it and kept in registers that are scarce.
__device__ __forceinline__ int recomputed_from(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace fp8blk::sm90
