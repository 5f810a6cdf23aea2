// A small kernel that starts early would put all its CTAs on the few SMs that the running kernel has left,
// and they would take turns there.
#pragma once

namespace fp8blk {

// More would not all fit an H100 at four to an SM.
constexpr int kMostSpreadCtas = 512;

// Lets only four CTAs onto an SM, by claiming 16 of its 64 barriers. `count` is any parameter that is never
// negative.
__device__ __forceinline__ void spread_over_sms(int count) {
  if (count < 0) asm volatile("bar.sync 15;");
}

}  // namespace fp8blk
