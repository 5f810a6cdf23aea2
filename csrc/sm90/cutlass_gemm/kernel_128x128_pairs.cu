#include "sm90/cutlass_gemm/kernel.cuh"

template void fp8blk::sm90::stock::launch_kernel<128, 2>(const GemmParams&, int, cudaStream_t);
