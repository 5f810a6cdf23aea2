// A product on its way to a kernel: what the dense and the expert ops share once their arguments are checked.
#pragma once

#include "ops/call.h"
#include "ops/weight_format.h"
#include "sm90/fp8_gemm/plan/plan.h"

namespace fp8blk::ops {

// Throws if no kernel serves the shape. `weight` is the sizes of one matrix or of a stack.
GemmShape product_shape(Routing routing, int64_t m, Sizes weight, BlockSize block, Backend backend);

// A bias is `[N]` for one weight; `[G, N]` or `[G * N]` for a stack.
void require_bias(const std::optional<Tensor>& bias, const Tensor& w);
View bias_view(Call& call, const std::optional<Tensor>& bias, const Tensor& w);

// `[T, G, K]` is G matrices whose rows are interleaved.
View interleaved(View view);

// How many weights are likely to get rows, and how many each.
struct Expectation {
  int batches, rows;
};

class Product {
 public:
  // `m` rows, in each batch unless grouped, against `w`, which is one matrix or a stack.
  // `params.shape.block_k` is the tokens' group: that of `a_scales` if they come quantized, or else the one
  // that the weight's format quantizes in.
  Product(Call& call, Routing routing, int64_t m, const Tensor& w, const Tensor& w_scales, BlockSize block,
          Options options, const Tensor* a_scales = nullptr);

  // The caller sets `a`, `a_scales` and `out`, and where they apply `bias`, `rows` and `scale_format`.
  GemmParams params;

  // For expert products.
  void expect(int64_t batches, int64_t rows);

  // Whether to hand over these unquantized tokens as `a`, for `run` to quantize inside or beside the GEMM.
  // Either way `run` then takes the plan that was chosen with the quantizer in mind.
  bool quantizes(const View& x, bool scale_is_given);

  // Points `a` at new memory for codes, and `a_scales` too unless a static scale is there.
  void allocate_quantized_tokens();

  // Makes this product quantize SiLU(gate) * up of its result, and store only that, if it has the
  // rows to gain from it. `x` is the type that the result would have had.
  bool take_swiglu(Element x);

  void run();

 private:
  sm90::fp8::Request request() const;
  sm90::fp8::Plan plan() const;
  void start_token_stream(const sm90::fp8::Plan& plan);

  Call& call_;
  Options options_;
  const FormatKernels* format_kernels_;  // null for FP8
  Expectation expected_;
  bool can_quantize_ = false, scale_is_given_ = false;
};

}  // namespace fp8blk::ops
