// Residual add, RMSNorm and quantization, a CTA for each row. A thread keeps its first strip in registers;
// on rows too long for that, it reads its other strips back from the sum that it wrote.
#include "quantize/strip_grid.cuh"

namespace fp8blk {
namespace {

constexpr int kMaxThreads = 512;

__device__ __forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ __forceinline__ float sum_over_cta(float value) {
  __shared__ float of_warps[32];
  value = sum_over_warp(value);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_over_warp(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0);
}

template <Element kElement, Element kWeightElement>
__global__ void __launch_bounds__(kMaxThreads, kElement == Element::kFloat32 ? 1 : 2)
    rms_norm_quantize(const __grid_constant__ RmsNormParams norm, int strips) {
  const QuantizeParams& params = norm.quantize;
  const int columns = params.shape.columns;
  const unsigned rows = params.shape.rows;
  const auto place_of = [&](int strip) {
    return StripPlace{blockIdx.x / rows, blockIdx.x % rows, strip * kStrip, strip < strips};
  };
  const auto load_weight = [&](int strip) {
    return load_strip<kWeightElement>(norm.weight, {0, 0, strip * kStrip, true}, columns);
  };
  let_next_kernel_start();
  wait_for_previous_kernel();

  auto weight = load_weight(threadIdx.x);
  RawStrip<kElement> kept;
  float squares = 0;
  // Downwards, so that the loop ends on the strip to keep.
  for (int strip = (strips - 1) / blockDim.x * blockDim.x + threadIdx.x; strip >= 0; strip -= blockDim.x) {
    const StripPlace place = place_of(strip);
    Strip values;
    kept = load_strip<kElement>(params.x, place, columns);
    if (norm.residual.data != nullptr) {
      Strip residual;
      load_strip<kElement>(norm.residual, place, columns).widen(residual);
      kept.widen(values);
#pragma unroll
      for (int i = 0; i < kStrip; ++i) values[i] += residual[i];
      kept.round(values);
    }
    if (place.column < columns)
      kept.store(norm.sum.at(place.batch, place.row, place.column), columns - place.column);
    kept.widen(values);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) squares += values[i] * values[i];
  }

  const float factor = rsqrtf(sum_over_cta(squares) / columns + norm.norm_eps);
  for (int first = 0; first < strips; first += blockDim.x) {
    const StripPlace place = place_of(first + threadIdx.x);
    if (first > 0)
      kept = load_strip<kElement>(norm.sum, place, columns), weight = load_weight(first + threadIdx.x);
    Strip values, weights;
    kept.widen(values), weight.widen(weights);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) values[i] = values[i] * factor * weights[i];
    store_strip(params, place, quantize_strip(params, values));
  }
}

}  // namespace

void launch_rms_norm_quantize(const RmsNormParams& params, cudaStream_t stream) {
  const BlockShape& shape = params.quantize.shape;
  const int strips = strips_in_row(params.quantize);
  const int threads = round_up(ceil_div(strips, ceil_div(strips, kMaxThreads)), 32);
  with_float_type(params.quantize.x.element, [&](auto element) {
    with_float_type(params.weight.element, [&](auto weight_element) {
      launch(rms_norm_quantize<decltype(element)::value, decltype(weight_element)::value>,
             {dim3(shape.batches * shape.rows), threads}, stream, params, strips);
    });
  });
}

}  // namespace fp8blk
