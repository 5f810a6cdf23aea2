#include "gemm/sm90/kernel.cuh"

template fp8blk::sm90::Kernel fp8blk::sm90::kernel_in_shard<2>(int);
