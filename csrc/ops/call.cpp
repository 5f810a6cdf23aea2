#include "ops/call.h"

#include <dlfcn.h>

#include <array>
#include <utility>

#include "common/context.h"
#include "common/cuda_error.h"
#include "common/per_device.h"

namespace fp8blk::ops {
namespace {

using GetStream = AOTITorchError (*)(int32_t, void**);

// Looked up at run time, so that the library also loads beside a CPU-only torch.
GetStream find_get_stream() {
  void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  void* function = library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
  if (function == nullptr)
    throw std::runtime_error("this torch has no libtorch_cuda.so; install a CUDA build of torch");
  return reinterpret_cast<GetStream>(function);
}

// FP8BLK_CUDA_ARCHS reads "90a,100f". Code for an "a" target runs on that GPU alone, and code for an "f"
// target on the later ones of its family too. Gives the target's number, or 0 if there is none for the GPU.
constexpr int target_for(int capability) {
  int number = 0;
  for (const char c : std::string_view(FP8BLK_CUDA_ARCHS)) {
    if (c >= '0' && c <= '9') {
      number = 10 * number + (c - '0');
    } else if (number == capability || (c == 'f' && number / 10 == capability / 10 && number < capability)) {
      return number;
    } else {
      number = 0;
    }
  }
  return 0;
}

int capability_of(int device) {
  static PerDevice<int> capabilities;
  return capabilities.get(device, [&] {
    int major = 0, minor = 0;
    check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
               "asking for the GPU's kind");
    check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device),
               "asking for the GPU's kind");
    return 10 * major + minor;
  });
}

// A runtime works with any driver of its major version, or a later one.
bool driver_suffices() { return driver_version() / 1000 >= CUDART_VERSION / 1000; }

// Packed scales have a row for each row of codes, of which each block's first counts.
View as_scales(View view, const Tensor& scales, int64_t block_rows) {
  if (view.element != Element::kInt32) return view;
  view.element = Element::kPackedExponents;
  if (block_rows > 1) view.row_stride *= block_rows < scales.size(-2) ? block_rows : 0;
  return view;
}

}  // namespace

void Call::meet(const Tensor& tensor) {
  if (device_ < 0) device_ = tensor.cuda_device();
  require(device_ >= 0 && device_ == tensor.cuda_device());
}

int Call::architecture() const { return driver_suffices() ? target_for(capability_of(device_)) : 0; }

cudaStream_t Call::stream() {
  if (stream_) return *stream_;
  static const GetStream get_stream = find_get_stream();
  if (!driver_suffices()) throw Unsupported("the NVIDIA driver is older than this build's CUDA; update it");
  if (!has_kernels()) {
    throw Unsupported("cuda:" + std::to_string(device_) + " is an sm" +
                      std::to_string(capability_of(device_)) +
                      " GPU, and this build has kernels for " FP8BLK_CUDA_ARCHS "; use backend='auto'");
  }
  int32_t current = 0;
  check_torch(aoti_torch_get_current_device_index(&current), "asking for the current device");
  if (current != device_) {
    DeviceGuardHandle guard = nullptr;
    check_torch(aoti_torch_create_device_guard(device_, &guard), "changing the current device");
    guard_.reset(guard);
  }
  ensure_context(device_);  // which the driver needs for TMA descriptors

  void* stream = nullptr;
  check_torch(get_stream(device_, &stream), "asking for the current stream");
  return *(stream_ = static_cast<cudaStream_t>(stream));
}

const Capacity& Call::capacity() {
  if (capacity_ == nullptr) capacity_ = &capacity_of(stream());
  return *capacity_;
}

int Call::sms(const Options& options) {
  return options.num_sms > 0 ? least(options.num_sms, capacity().sms()) : capacity().sms();
}

View Call::keep(Tensor tensor, int row_dims) {
  return *temporaries_.emplace_back(std::move(tensor)).view(row_dims);
}

View Call::copy(const Tensor& tensor, int row_dims, int row_multiple) {
  Tensor copy = Tensor::empty_strided(tensor.sizes(), dense_strides(tensor.sizes(), row_multiple),
                                      tensor.dtype(), device_);
  copy.copy_from(tensor);
  return keep(std::move(copy), row_dims);
}

View Call::temporary(int64_t rows, int64_t columns, Element element, bool dense) {
  const int64_t row_stride = dense ? columns : round_up(columns, 16 / bytes_of(element));
  View view = keep(empty(std::array{rows * row_stride}, element));
  view.row_stride = row_stride * bytes_of(element);
  return view;
}

View Call::temporary_batch(int64_t batches, int64_t rows, int64_t columns, Element element) {
  View view = temporary(batches * rows, columns, element);
  view.batch_stride = rows * view.row_stride;
  return view;
}

View Call::temporary_scales(int64_t rows, int64_t groups) {
  View view = temporary(groups, rows, Element::kFloat32);
  std::swap(view.row_stride, view.column_stride);
  return view;
}

View Call::view(const Tensor& tensor, int row_dims) {
  const std::optional<View> view = tensor.view(row_dims);
  return view ? *view : copy(tensor, row_dims, 1);
}

View Call::codes_for_tma(const Tensor& codes) {
  const View view = *codes.view();
  const bool rows_overlap = codes.size(-2) > 1 && view.row_stride < codes.size(-1);
  const bool batches_overlap = codes.dim() > 2 && codes.size(0) > 1 && view.batch_stride < codes.size(-1);
  return view.has_aligned_rows(1) && !rows_overlap && !batches_overlap ? view : copy(codes, 1, 16);
}

View Call::scales(const Tensor& scales, int64_t block_rows) {
  return as_scales(view(scales), scales, block_rows);
}

View Call::scales_for_gemm(const Tensor& tensor, int64_t block_rows) {
  const View result = scales(tensor, block_rows);
  // bmm steps along a_scales' first dimension as the others do along rows.
  const bool fits = (result.row_stride | result.column_stride | result.batch_stride) <= UINT32_MAX;
  return fits ? result : as_scales(copy(tensor, 1, 1), tensor, block_rows);
}

}  // namespace fp8blk::ops
