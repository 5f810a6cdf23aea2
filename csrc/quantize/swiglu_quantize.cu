// activation(gate) * up, quantized without a trip through memory.
#include "quantize/activation.cuh"
#include "quantize/strip_grid.cuh"

namespace fp8blk {
namespace {

// With live counts the grid is sized for the GPU, not for the capacity, and loops.
constexpr unsigned kCtasForLiveRows = 2048, kLeastCtasForBatch = 32;

// The regular kernel takes neither live counts nor row factors.
template <Element kElement, Activation kActivation, bool kRegular>
__global__ void __launch_bounds__(kStripThreads, kRegular&& kElement != Element::kFloat32 ? 6 : 4)
    swiglu_quantize(const __grid_constant__ SwigluQuantizeParams swiglu, int strips) {
  const QuantizeParams& params = swiglu.quantize;
  const int columns = params.shape.columns;
  const auto rows_of = [&](int64_t batch) {
    if (swiglu.settled_rows != nullptr) return int64_t{__ldcg(swiglu.settled_rows)};
    if (kRegular || swiglu.live_rows.data == nullptr) return params.shape.rows;
    begin_quantizing(params);
    return clamped<int64_t>(*reinterpret_cast<const int*>(swiglu.live_rows.at(0, 0, batch)), 0,
                            params.shape.rows);
  };
  for_each_strip<kRegular>(params.shape.batches, strips, rows_of, [&](const StripPlace& place) {
    const StripSource<kElement, kRegular> gate_source(params.x, place, columns),
        up_source(params.x, place, columns, columns);
    const StripTarget target(params, place);
    begin_quantizing(params);
    if (__all_sync(~0u, !place.in_matrix)) return;
    const auto raw_gate = gate_source.load(), raw_up = up_source.load();
    Strip gate, up;
    raw_gate.to_floats(gate), raw_up.to_floats(up);
    if (!kRegular && swiglu.row_factors != nullptr && place.in_matrix) {
      const float factor = swiglu.row_factors[place.row];
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] *= factor, up[i] *= factor;
    }
#pragma unroll
    for (int i = 0; i < kStrip; ++i) gate[i] = activate<kActivation>(gate[i]) * up[i];
    target.store<kRegular>(params, quantize_strip<kRegular>(params, gate));
  });
}

}  // namespace

void launch_swiglu_quantize(const SwigluQuantizeParams& params, cudaStream_t stream) {
  LaunchShape shape = strip_launch_shape(params.quantize);
  if (params.live_rows.data != nullptr) {
    shape.grid.x = least(shape.grid.x, greatest(kCtasForLiveRows / shape.grid.y, kLeastCtasForBatch));
  }
  with_float_type(params.quantize.x.element, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    const bool regular =
        is_regular(params.quantize) && params.live_rows.data == nullptr && params.row_factors == nullptr;
    launch(params.activation == Activation::kGelu ? swiglu_quantize<kElement, Activation::kGelu, false>
           : regular                              ? swiglu_quantize<kElement, Activation::kSilu, true>
                                                  : swiglu_quantize<kElement, Activation::kSilu, false>,
           shape, stream, params, strips_in_row(params.quantize));
  });
}

}  // namespace fp8blk
