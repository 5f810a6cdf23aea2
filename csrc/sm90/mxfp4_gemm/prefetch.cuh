// The last CTAs of the launch in front of the decode kernel bring into L2 what that needs first. They keep
// memory busy for the two microseconds until its own loads begin.
#pragma once

#include "common/global_memory.cuh"
#include "common/launch.cuh"
#include "sm90/mxfp4_gemm/prepare.h"

namespace fp8blk::sm90::mxfp4 {

// Lines of the exponents, and then one line of each weight in each piece of K, up to about 4 MB.
class Prefetch {
  static constexpr int kMostWeightLines = 33 << 10;
  static constexpr int64_t kMostExponentBytes = 2 << 20;
  // On an H100, a burst that comes sooner or from more SMs holds up the start of the product.
  static constexpr unsigned kPauseCycles = 1000, kMostCtas = 16;

 public:
  // Without pieces there is nothing to do.
  Prefetch(const GemmParams& params, const Pieces& pieces, unsigned first_cta)
      : first_cta_(first_cta),
        exponents_(params.w_scales.data),
        weights_(params.w.data),
        row_stride_(params.w.row_stride),
        pieces_(pieces),
        by_pieces_(greatest(pieces.count, 1)) {
    if (pieces.count == 0) return;
    const Exponents exponents(params);
    const View& view = exponents.view;
    const int64_t bytes = int64_t{exponents.rows} * exponents.groups;
    const bool is_dense = view.column_stride == bytes_of(view.element) && view.row_stride == exponents.groups;
    if (is_dense && bytes <= kMostExponentBytes) exponent_lines_ = ceil_div(bytes, kLineBytes);
    lines_ = exponent_lines_ + least(params.shape.n * pieces.count, kMostWeightLines);
  }

  unsigned ctas(int threads) const { return least(blocks_for(lines_, threads), kMostCtas); }
  __device__ __forceinline__ unsigned first_cta() const { return first_cta_; }

  // These CTAs read nothing, so they leave it to the others to wait for the previous kernel.
  __device__ __forceinline__ void run() const {
    let_next_kernel_start();
    for (const unsigned start = clock(); unsigned(clock()) - start < kPauseCycles;) {
    }
#pragma unroll 1
    for (unsigned line = (blockIdx.x - first_cta_) * blockDim.x + threadIdx.x; line < lines_;
         line += (gridDim.x - first_cta_) * blockDim.x) {
      const char* address = exponents_ + line * kLineBytes;
      if (line >= exponent_lines_) {
        const int row = by_pieces_.divide(line - exponent_lines_);
        const int piece = line - exponent_lines_ - row * pieces_.count;
        address = weights_ + row * row_stride_ + pieces_.first_block(piece) * kWeightBlockBytes;
      }
      prefetch_to_l2(address);
    }
  }

 private:
  unsigned first_cta_, exponent_lines_ = 0, lines_ = 0;
  const char *exponents_, *weights_;
  int64_t row_stride_;
  Pieces pieces_;
  Divisor by_pieces_;
};

}  // namespace fp8blk::sm90::mxfp4
