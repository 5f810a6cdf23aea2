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

}  // namespace fp8blk
