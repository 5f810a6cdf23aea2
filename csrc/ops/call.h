// One call of an op: its device and stream, and the temporary tensors that must live until it has launched.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/capacity.h"
#include "ops/conditions.h"
#include "ops/options.h"

namespace fp8blk::ops {

class Call {
 public:
  explicit Call(int device = -1) : device_(device) {}

  // Every tensor argument passes here, and must be on the same GPU.
  void meet(const Tensor& tensor);

  int device() const { return device_; }

  // Which kernels the device runs: 90 for sm90, 100 for the sm100 family. 0 if this library has none for it,
  // or the driver is too old.
  int architecture() const;
  bool has_kernels() const { return architecture() != 0; }

  // The device's current stream. Also makes the device current, until the call ends.
  cudaStream_t stream();

  // The SMs and clusters of that stream: the whole GPU's, or a green context's.
  const Capacity& capacity();

  // How many of those SMs the options leave to the call.
  int sms(const Options& options);

  Tensor empty(Sizes sizes, Element element) const { return Tensor::empty(sizes, element, device_); }

  // Memory for a matrix with aligned rows, or with `dense`, with no gaps between them.
  View temporary(int64_t rows, int64_t columns, Element element, bool dense = false);

  // The same for a stack of matrices with aligned rows.
  View temporary_batch(int64_t batches, int64_t rows, int64_t columns, Element element);

  // Memory for the fp32 scales of `rows` rows, in the "tma" layout.
  View temporary_scales(int64_t rows, int64_t groups);

  // These give a view of the tensor where there is one, and of a copy otherwise.
  View view(const Tensor& tensor, int row_dims = 1);
  View view(const std::optional<Tensor>& tensor) { return tensor ? view(*tensor) : View{}; }
  View codes_for_tma(const Tensor& codes);
  // With a row for each block of `block_rows` rows of codes, even when packed.
  View scales(const Tensor& scales, int64_t block_rows = 1);
  // The same with strides under 2^32, as the GEMM reads them.
  View scales_for_gemm(const Tensor& scales, int64_t block_rows = 1);

 private:
  struct DeleteGuard {
    void operator()(DeviceGuardHandle guard) const { aoti_torch_delete_device_guard(guard); }
  };

  View keep(Tensor tensor, int row_dims = 1);
  View copy(const Tensor& tensor, int row_dims, int row_multiple);

  int device_ = -1;
  std::optional<cudaStream_t> stream_;
  const Capacity* capacity_ = nullptr;
  std::unique_ptr<DeviceGuardOpaque, DeleteGuard> guard_;
  std::vector<Tensor> temporaries_;
};

}  // namespace fp8blk::ops
