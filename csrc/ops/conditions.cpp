#include "ops/conditions.h"

#include <algorithm>
#include <cfloat>
#include <string>

#include "ops/weight_format.h"

namespace fp8blk::ops {
namespace {

// Checks the dtype, and the columns that hold `groups` scales.
void require_scale_columns(const Tensor& scales, const Tensor& codes, int64_t groups) {
  const DType dtype = scales.dtype();
  const bool packed = dtype.is(Element::kInt32);
  require(packed || dtype.is_float() || dtype.is(Element::kExponent));
  require(scales.dim() == codes.dim() && scales.size(-1) == (packed ? ceil_div(groups, 4) : groups));
}

void require_same_leading(const Tensor& a, const Tensor& b, int trailing) {
  require(std::ranges::equal(a.sizes().first(a.dim() - trailing), b.sizes().first(b.dim() - trailing)));
}

}  // namespace

int dimension(int64_t size, const char* what) {
  if (size <= kMaxDimension) return size;
  // Not Unsupported: "auto" would hand such a size to the reference, which would run for hours.
  throw std::runtime_error(std::string(what) + " is " + std::to_string(size) +
                           ", expected at most 10**9 on CUDA; split the call along that dimension");
}

void require_shape(const Tensor& tensor, Sizes expected) {
  require(std::ranges::equal(tensor.sizes(), expected));
}

void require_activation_scales(const Tensor& scales, const Tensor& codes, BlockSide group) {
  require_scale_columns(scales, codes, group.count(codes.size(-1)));
  require_same_leading(scales, codes, 1);
}

void require_weight_scales(const Tensor& scales, const Tensor& codes, BlockSize block) {
  const WeightFormat& format = format_of(codes);
  require(format.block_columns == 0 ||
          (block.rows.given() == 1 && block.columns.given() == format.block_columns));
  require_scale_columns(scales, codes, block.columns.count(codes.size(-1) * format.codes_per_byte));
  require_same_leading(scales, codes, 2);
  require(scales.size(-2) ==
          (scales.dtype().is(Element::kInt32) ? codes.size(-2) : block.rows.count(codes.size(-2))));
}

void require_weight(const Tensor& w, const Tensor& scales, const Tensor& x, BlockSize block) {
  require(w.size(-1) * format_of(w).codes_per_byte == x.size(-1));
  require_weight_scales(scales, w, block);
}

void require_per_expert(const Tensor& counts, const Tensor& owner) {
  require(counts.dtype().is(Element::kInt32));
  require_shape(counts, owner.sizes().first(1));
}

ScaleFormat parse_scale_format(std::string_view name) {
  if (name == "fp32") return ScaleFormat::kFloat32;
  if (name == "pow2") return ScaleFormat::kPowerOfTwo;
  require(name == "ue8m0");
  return ScaleFormat::kUe8m0;
}

float parse_epsilon(double value) {
  require(value >= 0 && value <= FLT_MAX);
  return value;
}

void require_strip_group(BlockSide group, const char* argument) {
  if (group.given() == 32 || group.given() == 64 || group.given() == 128) return;
  throw Unsupported(std::string(argument) + " is " + std::to_string(group.given()) +
                    ", expected 32, 64 or 128 on CUDA with fp8blk's own kernels; use backend='auto'");
}

}  // namespace fp8blk::ops
