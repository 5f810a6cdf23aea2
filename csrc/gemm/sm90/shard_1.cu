#include "gemm/sm90/kernel.cuh"

template fp8blk::sm90::Kernels fp8blk::sm90::kernels_in_shard<1>(int);
