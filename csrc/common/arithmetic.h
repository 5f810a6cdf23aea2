// Integer arithmetic shared by host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FP8BLK_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FP8BLK_HOST_DEVICE inline
#endif

namespace fp8blk {

template <class T, class U>
FP8BLK_HOST_DEVICE constexpr auto ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
FP8BLK_HOST_DEVICE constexpr auto round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min and std::max are host functions.
template <class T>
FP8BLK_HOST_DEVICE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FP8BLK_HOST_DEVICE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FP8BLK_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return least(greatest(value, low), high);
}

}  // namespace fp8blk
