#include "gemm/sm90/widened/kernel.cuh"

namespace fp8blk::sm90::widened {

Kernel kernel_of(int variant) {
  return [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    const Kernel kernels[] = {widened_kernel<Traits<kIndices>>...};
    return kernels[variant];
  }(std::make_integer_sequence<int, kVariantCount>{});
}

}  // namespace fp8blk::sm90::widened
