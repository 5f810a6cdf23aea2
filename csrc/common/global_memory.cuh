// Prefetching global memory, and reading what other CTAs of a running grid have published in it.
#pragma once

#include <cstdint>

namespace fp8blk {

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class Word>
  requires(sizeof(Word) == 4)
__device__ __forceinline__ Word load_acquire(const Word* address) {
  Word value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ void wait_for_count(const int& counter, int count) {
  while (load_acquire(&counter) < count) __nanosleep(40);
}

// Lets TMA see the plain stores that this thread has acquired.
__device__ __forceinline__ void fence_for_tma_loads() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace fp8blk
