// CUTLASS's stock blockwise GEMM, out = a @ w.T: the second opinion behind config(backend="cutlass").
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace fp8blk::sm90 {

// With G = ceil(k / 128) groups. m, n and k are at least 1 and need not be multiples of anything: only
// addresses and row strides are aligned. Padding (between rows, or after a column of scales) is never read.
struct CutlassGemmParams {
  const void* a;          // e4m3 [m, k], strides (lda, 1), 16-byte aligned
  const void* w;          // e4m3 [n, k], strides (ldw, 1), 16-byte aligned
  const float* a_scales;  // [m, G], strides (1, m rounded up to 4): the "tma" layout, 16-byte aligned
  const float* w_scales;  // contiguous [ceil(n / 128), G], or [n, G] with per_row_w_scales
  float* out;             // [m, n], strides (ldo, 1), 16-byte aligned; its padding columns are unspecified
  int m, n, k;
  int64_t lda, ldw, ldo;  // in elements, also for one row: lda, ldw >= k and % 16 == 0; ldo >= n and % 4 == 0
  bool per_row_w_scales;  // weight blocks are (1, 128), not (128, 128)
  int sm_count;           // the most SMs to use, at least 1
};

// One launch on the current device: no workspace, no synchronization, safe during graph capture.
// Throws std::runtime_error if a requirement above is not met or the launch fails.
void launch_cutlass_gemm(const CutlassGemmParams& params, cudaStream_t stream);

// The kernel for weight blocks of (kBlockRows, 128), unchecked. Each is compiled in a file of its own.
template <int kBlockRows>
void launch_cutlass_kernel(const CutlassGemmParams& params, cudaStream_t stream);

}  // namespace fp8blk::sm90
