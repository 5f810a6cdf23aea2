// Tensors, through the C functions of libtorch's stable ABI. The C++ wrappers that come with it lack
// strided allocation and the E8M0 dtype, and allocate on the heap for every tensor that they hold.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/view.h"

namespace fp8blk::ops {

using Sizes = std::span<const int64_t>;
using Shape = std::vector<int64_t>;

// A dtype as an op's argument or a tensor gives it.
struct DType {
  int32_t id;

  static DType of(Element element);
  std::optional<Element> element() const;  // int32 is kInt32; its user knows whether it holds scales
  bool is(Element wanted) const { return element() == wanted; }
  bool is_float() const;
};

void check_torch(AOTITorchError status, const char* doing);

class Tensor {
 public:
  static Tensor borrow(AtenTensorHandle handle) { return Tensor(handle, false); }
  static Tensor empty(Sizes sizes, Element element, int device);
  static Tensor empty_strided(Sizes sizes, Sizes strides, DType dtype, int device);

  // Hands an allocated tensor over to the caller.
  AtenTensorHandle release() { return owner_.release(); }

  int dim() const { return sizes_.size(); }
  Sizes sizes() const { return sizes_; }
  int64_t size(int index) const { return sizes_[index < 0 ? index + dim() : index]; }
  int64_t stride(int index) const { return strides_[index < 0 ? index + dim() : index]; }  // in elements
  int64_t numel() const;
  char* data() const;
  DType dtype() const { return dtype_; }
  Element element() const { return *dtype_.element(); }
  int cuda_device() const { return device_; }  // -1 on any other kind of device

  // The tensor as a batch of matrices, whose rows are the `row_dims` dimensions before the last. Nothing
  // if its strides cannot be merged so. A dimension of one gets the stride that suits every kernel.
  std::optional<View> view(int row_dims = 1) const;

  void copy_from(const Tensor& source);
  void zero();

 private:
  struct Delete {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  Tensor(AtenTensorHandle handle, bool owned);

  AtenTensorHandle handle_;
  std::unique_ptr<AtenTensorOpaque, Delete> owner_;
  Sizes sizes_, strides_;
  DType dtype_;
  int device_;
};

// Strides of a contiguous tensor whose rows are padded to a multiple of `row_multiple` elements.
Shape dense_strides(Sizes sizes, int64_t row_multiple = 1);

Shape with_last(Sizes sizes, int64_t last);

// The product of all sizes but the last `trailing`.
int64_t leading_count(Sizes sizes, int trailing);

}  // namespace fp8blk::ops
