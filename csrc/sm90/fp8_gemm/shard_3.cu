#include "sm90/fp8_gemm/kernel.cuh"

template fp8blk::sm90::fp8::Kernels fp8blk::sm90::fp8::kernels_in_shard<3>(int);
