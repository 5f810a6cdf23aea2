#include <stdexcept>
#include <string>

#include "sm90/cutlass_gemm/gemm.h"

namespace fp8blk::sm90 {
namespace {

constexpr int64_t kTmaAlignment = 16;
constexpr int64_t kTmaStrideLimit = int64_t{1} << 40;

void require(bool holds, const char* requirement) {
  if (!holds) throw std::runtime_error(std::string("fp8blk: the CUTLASS GEMM needs ") + requirement);
}

bool is_tma_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % kTmaAlignment == 0; }

bool is_tma_stride(int64_t stride, int columns, int64_t element_bytes) {
  return stride >= columns && stride < kTmaStrideLimit / element_bytes &&
         stride * element_bytes % kTmaAlignment == 0;
}

}  // namespace

void launch_cutlass_gemm(const CutlassGemmParams& p, cudaStream_t stream) {
  // These replace CUTLASS's can_implement, which takes every operand to be packed: it refuses ragged sizes
  // that TMA handles, and passes the misaligned addresses and strides that TMA does not.
  require(p.m >= 1 && p.n >= 1 && p.k >= 1 && p.sm_count >= 1, "m, n, k and sm_count of at least 1");
  require(is_tma_aligned(p.a) && is_tma_aligned(p.w) && is_tma_aligned(p.a_scales) && is_tma_aligned(p.out),
          "a, w, a_scales and out at multiples of 16 bytes");
  require(is_tma_stride(p.lda, p.k, 1) && is_tma_stride(p.ldw, p.k, 1) &&
              is_tma_stride(p.ldo, p.n, sizeof(float)),
          "rows of a, w and out that do not overlap and lie a multiple of 16 bytes apart");

  if (p.per_row_w_scales) {
    launch_cutlass_kernel<1>(p, stream);
  } else {
    launch_cutlass_kernel<128>(p, stream);
  }
}

}  // namespace fp8blk::sm90
