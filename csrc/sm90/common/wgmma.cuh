// The tensor cores' FP8 instruction.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>

#include "gemm/params.h"

namespace fp8blk::sm90 {

// A place in shared memory as wgmma's descriptors hold it: within the CTA, in units of 16 bytes.
__device__ __forceinline__ uint32_t wgmma_address(uint32_t shared_address, uint32_t offset = 0) {
  return ((shared_address & 0x3FFFF) + offset) / 16;
}
__device__ __forceinline__ uint32_t wgmma_address(const void* data, uint32_t offset = 0) {
  return wgmma_address(cute::cast_smem_ptr_to_uint(data), offset);
}

// partial (+)= a 64 x 32 slab times kColumns x 32, both K-major in shared memory with the 128-byte swizzle.
// Addresses come from wgmma_address. kSlabPitch is the distance in bytes from 8 rows of the slab to the
// next 8.
template <int kColumns, int kSlabPitch = 8 * kBlockK>
__device__ __forceinline__ void wgmma(float (&partial)[kColumns / 2], uint32_t slab, uint32_t columns,
                                      bool accumulate) {
  using Code = cutlass::float_e4m3_t;
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::_32>;
  using Mma = decltype(cute::SM90::GMMA::ss_op_selector<Code, Code, float, Shape>());
  constexpr uint64_t kSwizzle = uint64_t{1} << 62, kSlabLayout = kSwizzle | uint64_t{kSlabPitch / 16} << 32,
                     kColumnsLayout = kSwizzle | uint64_t{8 * kBlockK / 16} << 32;
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Mma::fma(kSlabLayout | slab, kColumnsLayout | columns, partial[kIndices]...,
             accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kColumns / 2>{});
}

// Keeps the compiler from moving uses of the registers across the wgmma fence or wait next to it.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

}  // namespace fp8blk::sm90
