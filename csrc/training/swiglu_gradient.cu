// SwiGLU's backward pass, quantized. A CTA turns a tile each of gate, up and the activation's gradient into
// the gradients of gate and up and the activation, in their places, and quantizes those one after another.
// Registers hold one of the three, and shared memory the others.
#include <cuda_pipeline_primitives.h>

#include "common/launch.cuh"
#include "quantize/activation.cuh"
#include "training/token_tile.cuh"

namespace fp8blk::training {
namespace {

// Each thread has its own places here, so none waits for another.
using Parked = uint4[2][kPatch][kThreads];
extern __shared__ uint4 parked_bytes[];

struct Results {
  float gate_grad, up_grad, activation;
};

// Adds `grad * activation` to `dot`. These comparisons keep a NaN, and so does a product with zero.
__device__ __forceinline__ Results differentiate(float gate, float up, float grad, float factor, float& dot,
                                                 const SwigluGradientParams& params) {
  const bool cuts_gate = gate > params.limit, cuts_up = fabsf(up) > params.limit;
  gate = cuts_gate ? params.limit : gate;
  up = (cuts_up ? copysignf(params.limit, up) : up) + params.beta;
  const float scaled = params.alpha * gate, share = logistic(scaled * kMinusLog2E);
  const float gated = gate * share, activation = gated * up;
  dot += grad * activation;
  return {grad * up * share * (1 + scaled * (1 - share)) * (cuts_gate ? 0 : factor),
          grad * gated * (cuts_up ? 0 : factor), activation * factor};
}

template <Element kElement>
__global__ void __launch_bounds__(kThreads, 2)
    swiglu_gradient(const __grid_constant__ SwigluGradientParams params) {
  Parked& parked = *reinterpret_cast<Parked*>(parked_bytes);
  const unsigned tiles = params.inner / kTile;
  const int first_column = blockIdx.x % tiles * kTile, column_bytes = 2 * (first_column + patch_column());
  wait_for_previous_kernel();
  let_next_kernel_start();
  const TokenBlock block(params.tokens, blockIdx.x / tiles);
  if (block.rows <= 0) return;

  Patch<kElement> gates;
  float factors[kPatch];
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    const int row = block.first_row + min(patch_row() + i, block.rows - 1);
    const char* h = params.h.row(0, row) + column_bytes;
    gates.load_aligned_row(i, h);
    __pipeline_memcpy_async(&parked[0][i][threadIdx.x], h + 2 * params.inner, sizeof(uint4));
    __pipeline_memcpy_async(&parked[1][i][threadIdx.x], params.grad.row(0, row) + column_bytes,
                            sizeof(uint4));
    factors[i] = *reinterpret_cast<const float*>(params.factors.at(0, 0, row));
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);

  Patch<Element::kBFloat16> results;
#pragma unroll
  for (int i = 0; i < kPatch; ++i) {
    Patch<kElement> ups, grads;
    ups.load_aligned_row(i, reinterpret_cast<char*>(&parked[0][i][threadIdx.x]));
    grads.load_aligned_row(i, reinterpret_cast<char*>(&parked[1][i][threadIdx.x]));
    // A row past the end repeats the last, so this makes it zero unless that one is not finite either.
    const bool is_live = patch_row() + i < block.rows;
    float dot = 0;
    uint32_t up_grads[kPatch / 2], activations[kPatch / 2];
#pragma unroll
    for (int w = 0; w < kPatch / 2; ++w) {
      const auto of_column = [&](int j) {
        return differentiate(gates.at(i, j), ups.at(i, j), grads.at(i, j), is_live ? factors[i] : 0, dot,
                             params);
      };
      const Results low = of_column(2 * w), high = of_column(2 * w + 1);
      results.words[i][w] = pack_pair(low.gate_grad, high.gate_grad, Element::kBFloat16);
      up_grads[w] = pack_pair(low.up_grad, high.up_grad, Element::kBFloat16);
      activations[w] = pack_pair(low.activation, high.activation, Element::kBFloat16);
    }
    parked[0][i][threadIdx.x] = {up_grads[0], up_grads[1], up_grads[2], up_grads[3]};
    parked[1][i][threadIdx.x] = {activations[0], activations[1], activations[2], activations[3]};
#pragma unroll
    for (int distance = 1; distance < kPatches; distance *= 2) dot += __shfl_xor_sync(~0u, dot, distance);
    if (patch_column() == 0 && is_live)
      reinterpret_cast<float*>(params.dots.row(0, first_column / kTile))[block.first_row + patch_row() + i] =
          dot;
  }

#pragma unroll 1
  for (int part = 0;; ++part) {
    const bool is_gradient = part < 2;
    quantize_tile(results, block, first_column + part % 2 * params.inner, 2 * params.inner,
                  is_gradient ? params.h_grad_by_rows : Codes{},
                  is_gradient ? params.h_grad_by_columns : params.a_by_columns, params.format);
    if (part == (params.a_by_columns.codes.data != nullptr ? 2 : 1)) break;
#pragma unroll
    for (int i = 0; i < kPatch; ++i)
      results.load_aligned_row(i, reinterpret_cast<char*>(&parked[part][i][threadIdx.x]));
  }
}

}  // namespace

void launch_swiglu_gradient(const SwigluGradientParams& params, cudaStream_t stream) {
  launch(params.h.element == Element::kBFloat16 ? swiglu_gradient<Element::kBFloat16>
                                                : swiglu_gradient<Element::kFloat16>,
         {dim3(unsigned(params.tokens.blocks) * (params.inner / kTile)), kThreads, sizeof(Parked)}, stream,
         params);
}

}  // namespace fp8blk::training
