#pragma once

#include <cuda.h>

#include <cstddef>

#include "common/cuda_error.h"

namespace fp8blk {

// Call on every descriptor after cuTensorMapEncodeTiled. Drivers up to CUDA 13.1 can set a flag that is
// unsafe for tensors under 128 KiB; CUTLASS clears it from 4.3.5 on, and so do we. `tensor_bytes` is the
// span from the tensor's first byte to its last, gaps between rows included.
inline void fix_small_tensor_map(CUtensorMap& map, size_t tensor_bytes) {
  constexpr int kLastFaultyDriver = 13010;
  constexpr size_t kSmallTensorBytes = 128 * 1024;
  constexpr cuuint64_t kUnsafeFlag = cuuint64_t{1} << 21;

  if (driver_version() <= kLastFaultyDriver && tensor_bytes < kSmallTensorBytes)
    map.opaque[1] &= ~kUnsafeFlag;
}

}  // namespace fp8blk
