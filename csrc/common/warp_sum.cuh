// A sum over neighbouring lanes of a warp, in a fixed order.
#pragma once

namespace fp8blk {

// The whole warp calls, and each run of kLanes lanes gets its own sum.
template <int kLanes = 32>
__device__ __forceinline__ float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = __fadd_rn(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

}  // namespace fp8blk
