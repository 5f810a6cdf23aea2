// Integer arithmetic shared by host and device code.
#pragma once

#include <bit>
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

// Division by a number that is known before the launch, as one multiplication. Exact for values under 2^31.
class Divisor {
 public:
  Divisor() = default;
  FP8BLK_HOST_DEVICE constexpr explicit Divisor(uint32_t divisor)
      : shift_(std::bit_width(divisor - 1)), multiplier_(ceil_div(uint64_t{1} << (31 + shift_), divisor)) {}

  FP8BLK_HOST_DEVICE uint32_t divide(uint32_t value) const {
    return uint32_t(uint64_t{2 * value} * multiplier_ >> 32) >> shift_;
  }

 private:
  uint32_t shift_, multiplier_;
};

}  // namespace fp8blk
