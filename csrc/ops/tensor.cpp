#include "ops/tensor.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "ops/ask_python.h"
#include "ops/out_of_memory.h"

namespace fp8blk::ops {
namespace {

// The ABI names these dtypes only from torch 2.11 on. Dtype numbers are serialized, so they never change.
constexpr int32_t kFloat8E8m0Id = 44, kFloat4E2m1PairId = 45;

struct KnownDType {
  int32_t id;
  Element element;
};

const KnownDType kKnownDTypes[] = {
    {aoti_torch_dtype_float8_e4m3fn(), Element::kE4M3},
    {aoti_torch_dtype_bfloat16(), Element::kBFloat16},
    {aoti_torch_dtype_float32(), Element::kFloat32},
    {aoti_torch_dtype_float16(), Element::kFloat16},
    {aoti_torch_dtype_int32(), Element::kInt32},
    {aoti_torch_dtype_int64(), Element::kInt64},
    {aoti_torch_dtype_uint8(), Element::kExponent},
    {kFloat8E8m0Id, Element::kExponent},
    {kFloat4E2m1PairId, Element::kE2M1},
};

// The one stride that steps through all these dimensions; 0 if they hold a single element.
std::optional<int64_t> merged_stride(Sizes sizes, Sizes strides) {
  int64_t stride = 0, count = 1;
  for (int i = sizes.size(); i-- > 0;) {
    if (sizes[i] == 1) continue;
    if (count == 1) stride = strides[i];
    if (strides[i] != stride * count) return std::nullopt;
    count *= sizes[i];
  }
  return stride;
}

// Elements from the first to the last, in a type that does not overflow.
double span_of(Sizes sizes, Sizes strides) {
  double span = 1;
  for (size_t i = 0; i < sizes.size(); ++i) span += double(sizes[i] - 1) * strides[i];
  return span;
}

// The ABI gives no reason, so Python asks for as much again, and passes torch's words on.
[[noreturn]] void throw_allocation_failure(double bytes, int device) {
  const std::string reason =
      ask_python("fp8blk::_why_not_allocated", device, int64_t(std::clamp(bytes, 0.0, 0x1p62)));
  if (reason.starts_with(kOutOfMemoryWords)) throw OutOfMemory(reason);
  throw std::runtime_error("torch could not allocate a tensor: " + reason);
}

}  // namespace

DType DType::of(Element element) {
  return {std::ranges::find(kKnownDTypes, element, &KnownDType::element)->id};
}

std::optional<Element> DType::element() const {
  const auto* known = std::ranges::find(kKnownDTypes, id, &KnownDType::id);
  return known == std::end(kKnownDTypes) ? std::nullopt : std::optional(known->element);
}

bool DType::is_float() const {
  return is(Element::kBFloat16) || is(Element::kFloat32) || is(Element::kFloat16);
}

void check_torch(AOTITorchError status, const char* doing) {
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error(std::string("torch failed while ") + doing);
}

Tensor::Tensor(AtenTensorHandle handle, bool owned) : handle_(handle), owner_(owned ? handle : nullptr) {
  int64_t dim = 0, *sizes = nullptr, *strides = nullptr;
  int32_t device_type = 0;
  check_torch(aoti_torch_get_dim(handle, &dim) | aoti_torch_get_sizes(handle, &sizes) |
                  aoti_torch_get_strides(handle, &strides) | aoti_torch_get_dtype(handle, &dtype_.id) |
                  aoti_torch_get_device_type(handle, &device_type) |
                  aoti_torch_get_device_index(handle, &device_),
              "describing a tensor");
  sizes_ = Sizes(sizes, dim);
  strides_ = Sizes(strides, dim);
  if (device_type != aoti_torch_device_type_cuda()) device_ = -1;
}

Tensor Tensor::empty(Sizes sizes, Element element, int device) {
  return empty_strided(sizes, dense_strides(sizes), DType::of(element), device);
}

Tensor Tensor::empty_strided(Sizes sizes, Sizes strides, DType dtype, int device) {
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype.id,
                               aoti_torch_device_type_cuda(), device, &handle) != AOTI_TORCH_SUCCESS) {
    throw_allocation_failure(double(bytes_of(*dtype.element())) * span_of(sizes, strides), device);
  }
  return Tensor(handle, true);
}

int64_t Tensor::numel() const { return leading_count(sizes_, 0); }

char* Tensor::data() const {
  const void* data = nullptr;
  check_torch(torch_get_const_data_ptr(handle_, &data), "finding a tensor's data");
  return static_cast<char*>(const_cast<void*>(data));
}

std::optional<View> Tensor::view(int row_dims) const {
  const int last = std::max(dim() - 1, 0), first_row = std::max(last - row_dims, 0);
  const auto batch_stride = merged_stride(sizes_.first(first_row), strides_);
  const auto row_stride =
      merged_stride(sizes_.subspan(first_row, last - first_row), strides_.subspan(first_row));
  if (!batch_stride || !row_stride) return std::nullopt;
  const int64_t column_stride = dim() > 0 && size(-1) > 1 ? strides_[last] : 1, bytes = bytes_of(element());
  return View{data(), *batch_stride * bytes, *row_stride * bytes, column_stride * bytes, element()};
}

void Tensor::copy_from(const Tensor& source) {
  // The tensors come from below autograd, but the copy starts from the top of the dispatcher.
  const bool grad_mode = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const AOTITorchError status = aoti_torch_copy_(handle_, source.handle_, true);
  aoti_torch_grad_mode_set_enabled(grad_mode);
  check_torch(status, "copying an operand");
}

void Tensor::zero() { check_torch(aoti_torch_zero_(handle_), "clearing a tensor"); }

Shape dense_strides(Sizes sizes, int64_t row_multiple) {
  Shape strides(sizes.size());
  int64_t stride = 1;
  for (int i = sizes.size(); i-- > 0; row_multiple = 1) {
    strides[i] = stride;
    stride *= round_up(std::max<int64_t>(sizes[i], 1), row_multiple);
  }
  return strides;
}

Shape with_last(Sizes sizes, int64_t last) {
  Shape shape(sizes.begin(), sizes.end());
  shape.back() = last;
  return shape;
}

int64_t leading_count(Sizes sizes, int trailing) {
  int64_t count = 1;
  for (int i = 0; i + trailing < std::ssize(sizes); ++i) count *= sizes[i];
  return count;
}

}  // namespace fp8blk::ops
