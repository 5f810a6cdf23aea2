// TMA's loads into shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "sm90/common/barriers.cuh"

namespace fp8blk::sm90 {

constexpr uint64_t kKeepInL2 = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr uint64_t kDropFromL2 = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);

// ptxas 12.4 can move this prefetch ahead of the sum that makes its address, and the kernel then faults.
__device__ __forceinline__ void prefetch_descriptor([[maybe_unused]] const CUtensorMap* map) {
#if __CUDACC_VER_MAJOR__ >= 13
  cute::prefetch_tma_descriptor(map);
#endif
}

__device__ __forceinline__ void load_box(const CUtensorMap& map, const Barrier& full, uint64_t hint, void* to,
                                         int column, int row, int batch = 0) {
  cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(const_cast<Barrier*>(&full)), hint, to,
                               column, row, batch);
}

}  // namespace fp8blk::sm90
