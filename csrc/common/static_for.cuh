// A loop whose index is a constant in each pass.
#pragma once

#include <utility>

namespace fp8blk {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <int kCount, class F>
__device__ __forceinline__ void static_for(F f) {
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    (f(Constant<kIndices>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

}  // namespace fp8blk
