#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace fp8blk {

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call starts clean
  throw std::runtime_error(std::string("CUDA error while ") + doing + ": " + cudaGetErrorString(status));
}

// The newest CUDA that the driver supports, as 12040 for 12.4. 0 without a driver.
inline int driver_version() {
  static const int version = [] {
    int found = 0;
    check_cuda(cudaDriverGetVersion(&found), "asking for the driver's version");
    return found;
  }();
  return version;
}

}  // namespace fp8blk
