// activation(gate) * up, quantized without a trip through memory.
#include "quantize/strip_grid.cuh"

namespace fp8blk {
namespace {

// With live counts the grid is sized for the GPU, not for the capacity, and loops.
constexpr unsigned kCtasForLiveRows = 2048, kLeastCtasForBatch = 32;

template <Activation kActivation>
__device__ __forceinline__ float activate(float gate) {
  if constexpr (kActivation == Activation::kGelu) return 0.5f * gate * (1 + erff(gate * 0.70710678f));
  float decay, sigmoid;  // the flushing forms need no range fix-ups, and lose nothing that a code could hold
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(gate * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + decay));
  return gate * sigmoid;
}

template <Element kElement, Activation kActivation>
__global__ void __launch_bounds__(kStripThreads, 4)
    gated_quantize(const __grid_constant__ GatedParams gated, int strips) {
  const QuantizeParams& params = gated.quantize;
  const int columns = params.shape.columns;
  let_next_kernel_start();
  for (int64_t batch = blockIdx.y; batch < params.shape.batches; batch += gridDim.y) {
    int64_t rows = params.shape.rows;
    if (gated.live_rows.data != nullptr) {
      wait_for_previous_kernel();
      rows = clamped<int64_t>(*reinterpret_cast<const int*>(gated.live_rows.at(0, 0, batch)), 0, rows);
    }
    for_each_strip(batch, rows, strips, [&](const StripPlace& place) {
      wait_for_previous_kernel();
      const auto raw_gate = load_strip<kElement>(params.x, place, columns);
      const auto raw_up = load_strip<kElement>(params.x, place, columns, columns);
      Strip gate, up;
      raw_gate.widen(gate), raw_up.widen(up);
      if (gated.row_factors != nullptr && place.in_matrix) {
        const float factor = gated.row_factors[place.row];
#pragma unroll
        for (int i = 0; i < kStrip; ++i) gate[i] *= factor, up[i] *= factor;
      }
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] = activate<kActivation>(gate[i]) * up[i];
      store_strip(params, place, quantize_strip(params, gate));
    });
  }
}

}  // namespace

void launch_gated_quantize(const GatedParams& params, cudaStream_t stream) {
  LaunchShape shape = strip_launch_shape(params.quantize);
  if (params.live_rows.data != nullptr) {
    shape.grid.x = least(shape.grid.x, greatest(kCtasForLiveRows / shape.grid.y, kLeastCtasForBatch));
  }
  with_float_type(params.quantize.x.element, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    launch(params.activation == Activation::kSilu ? gated_quantize<kElement, Activation::kSilu>
                                                  : gated_quantize<kElement, Activation::kGelu>,
           shape, stream, params, strips_in_row(params.quantize));
  });
}

}  // namespace fp8blk
