// TMA's loads into shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "sm90/common/barriers.cuh"

namespace fp8blk::sm90 {

constexpr uint64_t kKeepInL2 = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr uint64_t kDropFromL2 = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);

__device__ __forceinline__ void load_box(const CUtensorMap& map, const Barrier& full, uint64_t hint, void* to,
                                         int column, int row, int batch = 0) {
  cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(const_cast<Barrier*>(&full)), hint, to,
                               column, row, batch);
}

}  // namespace fp8blk::sm90
