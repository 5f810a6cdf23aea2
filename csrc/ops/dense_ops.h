// The ops that another op is made of. Each takes its schema's arguments.
#pragma once

#include <array>

#include "ops/call.h"

namespace fp8blk::ops {

Tensor linear(Call& call, const Tensor& x, const Tensor& w, const Tensor& w_scales,
              const std::optional<Tensor>& bias, BlockSize block, std::string_view format_name,
              const std::optional<Tensor>& input_scale, Options options);

Tensor gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w, const Tensor& w_scales,
            const std::optional<Tensor>& bias, BlockSize block, DType out_dtype, Options options);

std::array<Tensor, 2> gemm_silu_mul_quantize(Call& call, const Tensor& a, const Tensor& a_scales,
                                             const Tensor& w, const Tensor& w_scales,
                                             const std::optional<Tensor>& bias, BlockSize block,
                                             DType product_dtype, std::string_view format_name,
                                             std::string_view layout, std::string_view activation_name,
                                             std::optional<double> swiglu_limit, double swiglu_alpha,
                                             double swiglu_beta, Options options);

std::array<Tensor, 3> rms_norm_quantize(Call& call, const Tensor& x, const Tensor& weight,
                                        const std::optional<Tensor>& residual, double norm_eps,
                                        BlockSide group, std::string_view format, std::string_view layout,
                                        double eps);

}  // namespace fp8blk::ops
