#include "sm90/mxfp8_gemm/kernel.cuh"

namespace fp8blk::sm90::mxfp8 {

Kernel kernel_of(int variant) {
  return [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    const Kernel kernels[] = {mxfp8_kernel<Traits<kIndices>>...};
    return kernels[variant];
  }(std::make_integer_sequence<int, kVariantCount>{});
}

}  // namespace fp8blk::sm90::mxfp8
