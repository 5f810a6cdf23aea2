// Every kernel is launched as a programmatic dependent of the one before it in the stream: it may start
// early, and must call wait_for_previous_kernel() before it reads or writes global memory.
#pragma once

#include <cuda_runtime.h>

#include "common/context.h"
#include "common/cuda_error.h"
#include "common/view.h"

namespace fp8blk {

__device__ __forceinline__ void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel set itself up; its own wait still lasts until this one has finished.
__device__ __forceinline__ void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

constexpr int kSmallGridThreads = 1 << 17;

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;  // all CTAs run at the same time, so they may wait for each other

  // Such a grid is bound by latency, and gains more from sharing its SMs with the GEMMs around it than from a
  // large L1 cache.
  bool is_small() const { return int64_t{grid.x} * grid.y * threads <= kSmallGridThreads; }
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, cudaStream_t stream,
            const Arguments&... arguments) {
  if (shape.shared_bytes > 0) allow_shared_memory(reinterpret_cast<const void*>(kernel));
  cudaLaunchAttribute attributes[4];
  unsigned count = 0;
  if (shape.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  if (!shape.cooperative || driver_version() >= 13000) {  // older drivers are not known to take both
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
#if CUDART_VERSION >= 12050
  if (shape.is_small() && driver_version() >= 12050) {  // older drivers refuse the attribute
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
#endif
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
                                  stream,     attributes,          count};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

// Enough blocks for `items` threads; kernels loop where the grid's limit cuts this short.
inline unsigned blocks_for(int64_t items, int threads) {
  return static_cast<unsigned>(least<int64_t>(ceil_div(items, threads), 1 << 30));
}

// For kernels that give each thread one element of a batch of matrices.
inline LaunchShape shape_for_elements(int64_t elements) { return {dim3(blocks_for(elements, 256)), 256}; }

template <class F>
__device__ __forceinline__ void for_each_element(int64_t batches, int64_t rows, int64_t columns, F f) {
  const uint64_t total = batches * rows * columns, step = uint64_t{gridDim.x} * blockDim.x;
  for (uint64_t index = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; index < total; index += step) {
    f(index / columns / rows, index / columns % rows, index % columns);
  }
}

}  // namespace fp8blk
