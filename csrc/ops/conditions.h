// The conditions on arguments that several ops share. python/fp8blk/_ops/ has the same ones, with words.
#pragma once

#include <stdexcept>
#include <string_view>

#include "ops/tensor.h"

namespace fp8blk::ops {

struct Refused {};

inline void require(bool condition) {
  if (!condition) throw Refused{};
}

// A good call that these kernels cannot do, and why. Throw it before any launch: under backend="auto" the
// call then goes to the next backend that can.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Kernels count rows and columns in 32 bits, with room to round up, and a column of fp32 scales in bytes.
constexpr int64_t kMaxDimension = 1'000'000'000;

// Throws, in its own words, if a size is past what the kernels can count.
int dimension(int64_t size, const char* what);

// A group's width or a side of a block: positive, or -1 for the whole dimension.
class BlockSide {
 public:
  explicit BlockSide(int64_t side) : side_(side) { require(side > 0 || side == -1); }

  int64_t given() const { return side_; }
  int64_t count(int64_t size) const { return side_ == -1 ? 1 : size / side_ + (size % side_ != 0); }

  // A positive width that cuts `size` the same way. One block becomes 128 wide if that covers it.
  int64_t width(int64_t size) const {
    return side_ == -1 || side_ > greatest<int64_t>(size, 128) ? greatest<int64_t>(size, 128) : side_;
  }

 private:
  int64_t side_;
};

struct BlockSize {
  BlockSide rows, columns;
};

void require_shape(const Tensor& tensor, Sizes expected);
void require_activation_scales(const Tensor& scales, const Tensor& codes, BlockSide group);
void require_weight_scales(const Tensor& scales, const Tensor& codes, BlockSize block);

// A weight, or a stack of them, whose rows are as long as those of `x`, with its scales.
void require_weight(const Tensor& w, const Tensor& scales, const Tensor& x, BlockSize block);

void require_per_expert(const Tensor& counts, const Tensor& owner);
ScaleFormat parse_scale_format(std::string_view name);
float parse_epsilon(double value);

// For the fused quantizers, which have no kernel for other groups.
void require_strip_group(BlockSide group, const char* argument);

}  // namespace fp8blk::ops
