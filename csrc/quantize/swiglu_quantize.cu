// An MLP's activation, quantized without a trip through memory.
#include "quantize/activation.cuh"
#include "quantize/bias.cuh"
#include "quantize/few_rows.h"
#include "quantize/whole_rows.cuh"

namespace fp8blk {
namespace {

// With live counts the grid is sized for the GPU, not for the capacity, and loops.
constexpr unsigned kCtasForLiveRows = 2048, kLeastCtasForBatch = 32;

template <bool kRegular>
__device__ __forceinline__ int64_t rows_of(const SwigluQuantizeParams& swiglu, int64_t batch) {
  const QuantizeParams& params = swiglu.quantize;
  if (swiglu.settled_rows != nullptr) return __ldcg(swiglu.settled_rows);
  if (kRegular || swiglu.live_rows.data == nullptr) return params.shape.rows;
  begin_quantizing(params);
  return clamped<int64_t>(*reinterpret_cast<const int*>(swiglu.live_rows.at(0, 0, batch)), 0,
                          params.shape.rows);
}

// A strip of gate and its strip of up. The plain form is SwiGLU with no factors and no bias.
template <Element kElement, bool kRegular, bool kPlain>
class GateAndUp {
 public:
  __device__ __forceinline__ GateAndUp(const SwigluQuantizeParams& swiglu, const StripPlace& place)
      : gate_(swiglu.quantize.x, place, swiglu.quantize.shape.columns),
        up_(swiglu.quantize.x, place, swiglu.quantize.shape.columns,
            kPlain || swiglu.activation.is_gated() ? swiglu.quantize.shape.columns : 0) {}

  __device__ __forceinline__ void activate_into(Strip& gate, const SwigluQuantizeParams& swiglu,
                                                const StripPlace& place) const {
    const auto raw_gate = gate_.load(), raw_up = up_.load();
    Strip up;
    raw_gate.to_floats(gate), raw_up.to_floats(up);
    if constexpr (kPlain) {
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] = plain_swiglu(gate[i], up[i]);
      return;
    }
    if (swiglu.row_factors != nullptr && place.in_matrix) {
      const float factor = swiglu.row_factors[place.row];
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] = __fmul_rn(gate[i], factor), up[i] = __fmul_rn(up[i], factor);
    }
    if (swiglu.bias.data != nullptr && place.in_matrix) {
      // A gap between two experts' rows names anything.
      const int expert = clamped(swiglu.row_experts[place.row], 0, swiglu.experts - 1);
      const int columns = swiglu.quantize.shape.columns, count = columns - place.column;
      add_bias(gate, swiglu.bias, expert, place.column, count);
      if (swiglu.activation.is_gated()) add_bias(up, swiglu.bias, expert, columns + place.column, count);
    }
    activate(gate, up, swiglu.activation);
  }

 private:
  StripSource<kElement, kRegular> gate_, up_;
};

// The regular kernel takes no live counts.
template <Element kElement, bool kRegular, bool kPlain>
__global__ void __launch_bounds__(kStripThreads, !kPlain                         ? 3
                                                 : kElement != Element::kFloat32 ? 6
                                                                                 : 4)
    swiglu_quantize(const __grid_constant__ SwigluQuantizeParams swiglu, int strips) {
  const QuantizeParams& params = swiglu.quantize;
  const auto rows = [&](int64_t batch) { return rows_of<kRegular>(swiglu, batch); };
  for_each_strip<kRegular>(params.shape.batches, strips, rows, [&](const StripPlace& place) {
    const GateAndUp<kElement, kRegular, kPlain> source(swiglu, place);
    const StripTarget target(params, place);
    begin_quantizing(params);
    if (__all_sync(~0u, !place.in_matrix)) return;
    Strip values;
    source.activate_into(values, swiglu, place);
    target.store<kRegular>(params, quantize_strip<kRegular>(params, values));
  });
}

template <Element kElement, bool kPlain>
__global__ void __launch_bounds__(kStripThreads, kPlain ? 5 : 3)
    swiglu_quantize_whole_rows(const __grid_constant__ SwigluQuantizeParams swiglu, const RowTeams teams) {
  const QuantizeParams& params = swiglu.quantize;
  for (int64_t batch = blockIdx.y; batch < params.shape.batches; batch += gridDim.y) {
    const int64_t rows = rows_of<kPlain>(swiglu, batch);
    begin_quantizing(params);
    for (int64_t cta = blockIdx.x; cta * kStripThreads >> teams.shift < rows; cta += gridDim.x) {
      // Backwards, as L2 still has the last rows that a product wrote.
      const int64_t row = rows - 1 - teams.row(cta);
      const auto place = [&](int column) { return StripPlace{batch, row, column, row >= 0}; };
      quantize_whole_row(
          teams, params.eps, params.format,
          [&](int column, Strip& values) {
            GateAndUp<kElement, kPlain, kPlain>(swiglu, place(column))
                .activate_into(values, swiglu, place(column));
          },
          [&](int column, const QuantizedStrip& strip) { store_in_whole_row(params, place(column), strip); });
    }
  }
}

}  // namespace

void launch_swiglu_quantize(const SwigluQuantizeParams& params, cudaStream_t stream) {
  const bool whole_rows = !params.quantize.shape.suits_strips();
  LaunchShape shape =
      whole_rows ? whole_row_launch_shape(params.quantize) : strip_launch_shape(params.quantize);
  if (params.live_rows.data != nullptr) {
    shape.grid.x = least(shape.grid.x, greatest(kCtasForLiveRows / shape.grid.y, kLeastCtasForBatch));
  }
  const bool regular = is_regular(params.quantize) && params.live_rows.data == nullptr;
  const bool plain = regular && params.activation.is_plain_swiglu() && params.row_factors == nullptr &&
                     params.bias.data == nullptr;
  if (plain && params.settled_rows == nullptr && launch_few_rows(params.quantize, /*swiglu=*/true, stream))
    return;
  with_float_type(params.quantize.x.element, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    if (whole_rows) {
      return launch(
          plain ? swiglu_quantize_whole_rows<kElement, true> : swiglu_quantize_whole_rows<kElement, false>,
          shape, stream, params, row_teams(params.quantize));
    }
    launch(plain     ? swiglu_quantize<kElement, true, true>
           : regular ? swiglu_quantize<kElement, true, false>
                     : swiglu_quantize<kElement, false, false>,
           shape, stream, params, strips_in_row(params.quantize));
  });
}

}  // namespace fp8blk
