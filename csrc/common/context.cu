#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "common/context.h"
#include "common/cuda_error.h"
#include "common/driver.h"

namespace fp8blk {
namespace {

// A new context may get the handle of a destroyed one, but never its id.
using ContextKey = std::pair<CUcontext, unsigned long long>;

ContextKey key_of(CUcontext context) {
  unsigned long long id = 0;
  check_driver(FP8BLK_DRIVER(cuCtxGetId)(context, &id), "identifying a context");
  return {context, id};
}

CUcontext current_context() {
  CUcontext context = nullptr;
  check_driver(FP8BLK_DRIVER(cuCtxGetCurrent)(&context), "asking for the current context");
  return context;
}

CUcontext context_of(cudaStream_t stream) {
  CUcontext context = nullptr;
  CUresult status = FP8BLK_DRIVER(cuStreamGetCtx)(stream, &context);
  if (status ==
      CUDA_ERROR_NOT_SUPPORTED) {  // the answer of some CUDA 12 drivers for a green context's stream
    CUgreenCtx green = nullptr;
    check_driver(FP8BLK_DRIVER(cuStreamGetGreenCtx)(stream, &green), "asking for a stream's green context");
    status = FP8BLK_DRIVER(cuCtxFromGreenCtx)(&context, green);
  }
  check_driver(status, "asking for a stream's context");
  return context;
}

class PushedContext {
 public:
  explicit PushedContext(CUcontext context) {
    check_driver(FP8BLK_DRIVER(cuCtxPushCurrent)(context), "entering a stream's context");
  }
  PushedContext(const PushedContext&) = delete;
  ~PushedContext() {
    CUcontext popped;
    FP8BLK_DRIVER(cuCtxPopCurrent)(&popped);
  }
};

int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check_cuda(cudaGetDevice(&device), "asking for the current device");
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "asking about the GPU");
  return value;
}

int count_sms(CUcontext context) {
  const int all = device_attribute(cudaDevAttrMultiProcessorCount);
  if (find_in_driver("cuCtxGetDevResource") == nullptr) return all;  // such a driver has no green contexts
  CUdevResource resource{};
  check_driver(FP8BLK_DRIVER(cuCtxGetDevResource)(context, &resource, CU_DEV_RESOURCE_TYPE_SM),
               "counting a context's SMs");
  return std::min<int>(all, resource.sm.smCount);
}

// Never launched. With all of an SM's shared memory it stands for any kernel that fills an SM.
__global__ void fill_sm() {}

Capacity measure_capacity(CUcontext context) {
  const PushedContext pushed(context);
  allow_shared_memory(reinterpret_cast<const void*>(fill_sm));
  const size_t shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  Capacity capacity{{0, count_sms(context)}};
  for (unsigned size = 2; size <= kMaxCluster; ++size) {
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{dim3(size), dim3(256), shared_bytes, nullptr, &cluster, 1};
    int count = 0;
    const cudaError_t status = cudaOccupancyMaxActiveClusters(&count, fill_sm, &config);
    if (status == cudaErrorInvalidClusterSize) {  // these SMs are not neighbours enough for such a cluster
      cudaGetLastError();
      break;
    }
    check_cuda(status, "counting clusters");
    capacity.clusters[size] = std::min<int>(count, capacity.sms() / size);
  }
  return capacity;
}

}  // namespace

void ensure_context(int device) {
  if (current_context() == nullptr) check_cuda(cudaSetDevice(device), "setting the device");
}

const Capacity& capacity_of(cudaStream_t stream) {
  static std::mutex mutex;
  static std::map<ContextKey, Capacity> capacities;
  const ContextKey key = key_of(context_of(stream));
  const std::lock_guard lock(mutex);
  const auto known = capacities.find(key);
  return known != capacities.end() ? known->second : capacities[key] = measure_capacity(key.first);
}

void allow_shared_memory(const void* kernel) {
  thread_local std::set<std::pair<const void*, ContextKey>> allowed;
  const std::pair entry{kernel, key_of(current_context())};
  if (allowed.contains(entry)) return;
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - attributes.sharedSizeBytes;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
  allowed.insert(entry);
}

}  // namespace fp8blk
