#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <stdexcept>
#include <string>

namespace fp8blk {

// Call on every descriptor after cuTensorMapEncodeTiled. Drivers up to CUDA 13.1 can set a flag that is
// unsafe for tensors under 128 KiB; CUTLASS clears it from 4.3.5 on, and so do we. `tensor_bytes` is the
// span from the tensor's first byte to its last, gaps between rows included.
inline void fix_small_tensor_map(CUtensorMap& map, size_t tensor_bytes) {
  constexpr int kLastFaultyDriver = 13010;
  constexpr size_t kSmallTensorBytes = 128 * 1024;
  constexpr cuuint64_t kUnsafeFlag = cuuint64_t{1} << 21;

  static const bool driver_is_faulty = [] {
    int version = 0;
    if (const cudaError_t error = cudaDriverGetVersion(&version); error != cudaSuccess) {
      throw std::runtime_error(std::string("fp8blk: cannot read the CUDA driver's version: ") +
                               cudaGetErrorString(error));
    }
    return version <= kLastFaultyDriver;
  }();
  if (driver_is_faulty && tensor_bytes < kSmallTensorBytes) map.opaque[1] &= ~kUnsafeFlag;
}

}  // namespace fp8blk
