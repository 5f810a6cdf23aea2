#include "moe/moe.h"
#include "quantize/encode_short.cuh"
#include "quantize/whole_rows.cuh"

namespace fp8blk {
namespace {

constexpr int kBatch = 8;  // rows that a thread looks up at once

__device__ __forceinline__ void look_up_rows(const Slots& slots, const StripPlace& place, int first,
                                             int (&rows)[kBatch]) {
#pragma unroll
  for (int i = 0; i < kBatch; ++i)
    rows[i] =
        place.in_matrix && first + i < slots.top_k ? slots.rows[place.row * slots.top_k + first + i] : -1;
}

template <Element kElement, bool kShort>
__global__ void __launch_bounds__(kStripThreads, 4)
    quantize_to_slots(const __grid_constant__ Slots slots, const __grid_constant__ QuantizeParams params,
                      int strips) {
  const auto rows_of = [&](int64_t) { return params.shape.rows; };
  for_each_strip<kShort>(1, strips, rows_of, [&](const StripPlace& place) {
    const StripSource<kElement, kShort> source(params.x, place, params.shape.columns);
    const StripTarget first_row(params, {0, 0, place.column, place.in_matrix});
    wait_for_previous_kernel();
    let_next_kernel_start();
    const RawStrip<kElement> raw = source.load();
    int rows[kBatch];
    const auto look_up = [&](int first) { look_up_rows(slots, place, first, rows); };
    look_up(0);
    QuantizedStrip strip;
    if constexpr (kShort) {
      strip = quantize_short_strip(raw, params.format);
    } else {
      Strip values;
      raw.to_floats(values);
      strip = quantize_strip(params, values);
    }
    for (int first = 0; first < slots.top_k; look_up(first += kBatch)) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i] >= 0) first_row.below(params, rows[i]).template store<kShort>(params, strip);
      }
    }
  });
}

template <Element kElement>
__global__ void __launch_bounds__(kStripThreads, 4)
    quantize_whole_rows_to_slots(const __grid_constant__ Slots slots,
                                 const __grid_constant__ QuantizeParams params, const RowTeams teams) {
  const int64_t token = teams.row(blockIdx.x);
  const bool live = token < slots.tokens;
  wait_for_previous_kernel();
  let_next_kernel_start();
  quantize_whole_row(
      teams, params.eps, params.format,
      [&](int column, Strip& values) {
        load_strip<kElement>(params.x, {0, token, column, live}, params.shape.columns).to_floats(values);
      },
      [&](int column, const QuantizedStrip& strip) {
        for (int first = 0; live && first < slots.top_k; first += kBatch) {
          int rows[kBatch];
          look_up_rows(slots, {0, token, column, live}, first, rows);
#pragma unroll
          for (const int row : rows) store_in_whole_row(params, {0, row, column, row >= 0}, strip);
        }
      });
}

}  // namespace

void launch_quantize_to_slots(const Slots& slots, const QuantizeParams& params, cudaStream_t stream) {
  with_float_type(params.x.element, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    if (!params.shape.suits_strips()) {
      return launch(quantize_whole_rows_to_slots<kElement>, whole_row_launch_shape(params), stream, slots,
                    params, row_teams(params));
    }
    constexpr bool kMayBeShort = kElement != Element::kFloat32;
    launch(suits_short_encoder(params) ? quantize_to_slots<kElement, kMayBeShort>
                                       : quantize_to_slots<kElement, false>,
           strip_launch_shape(params), stream, slots, params, strips_in_row(params));
  });
}

}  // namespace fp8blk
