// What depends on the CUDA context. A green context has only some of its GPU's SMs.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/capacity.h"

namespace fp8blk {

// Gives a thread that has no current context the device's primary one, as its first CUDA call would.
void ensure_context(int device);

// What the stream's context can run at once.
const Capacity& capacity_of(cudaStream_t stream);

// Lets a kernel have as much dynamic shared memory as an SM offers, in the current context.
void allow_shared_memory(const void* kernel);

}  // namespace fp8blk
