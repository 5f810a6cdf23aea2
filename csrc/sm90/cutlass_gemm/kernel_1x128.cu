#include "sm90/cutlass_gemm/kernel.cuh"

template void fp8blk::sm90::launch_cutlass_kernel<1>(const CutlassGemmParams&, cudaStream_t);
