// Weights each slot's product, and sums a token's slots in their order.
#include "common/launch.cuh"
#include "moe/moe.h"
#include "quantize/strip.cuh"

namespace fp8blk {
namespace {

constexpr int kThreads = 128;

template <Element kElement>
__global__ void __launch_bounds__(kThreads, 4)
    combine_slots(const __grid_constant__ Slots slots, const __grid_constant__ CombineParams params,
                  int slots_in_row) {
  constexpr int kBatch = 16 / bytes_of(kElement);  // slots whose loads overlap
  let_next_kernel_start();
  const int64_t out_rows = slots.tokens * slots.top_k / slots_in_row;
  for_each_element(1, out_rows, ceil_div(params.columns, kStrip), [&](int64_t, int out_row, int strip) {
    const int column = strip * kStrip, count = params.columns - column;
    const int token = params.sum ? out_row : out_row / slots.top_k,
              first_choice = params.sum ? 0 : out_row % slots.top_k;
    Strip total = {};
    for (int first = 0; first < slots_in_row; first += kBatch) {
      int rows[kBatch];
      float weights[kBatch];
      RawStrip<kElement> products[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int choice = first_choice + min(first + i, slots_in_row - 1),
                  slot = token * slots.top_k + choice;
        const char* weight = slots.weights.at(0, token, choice);
        rows[i] = __ldcg(slots.rows + slot);
        weights[i] = params.apply_weights ? load_float</*kPastL1=*/true>(weight, slots.weights.element) : 1;
      }
      wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= slots_in_row) rows[i] = -1;
        products[i].load(params.products.at(0, rows[i], column), bytes_of(kElement),
                         rows[i] >= 0 ? count : 0);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i] < 0) continue;
        Strip values;
        products[i].widen(values);
#pragma unroll
        for (int j = 0; j < kStrip; ++j) total[j] += values[j] * (weights[i] * params.factor);
      }
    }
    RawStrip<kElement> result;
    result.round(total);
    result.store(params.out.at(0, out_row, column), count);
  });
}

}  // namespace

void launch_combine_slots(const Slots& slots, const CombineParams& params, cudaStream_t stream) {
  const int slots_in_row = params.sum ? slots.top_k : 1;
  const int64_t strips =
      int64_t{slots.tokens * slots.top_k / slots_in_row} * ceil_div(params.columns, kStrip);
  with_float_type(params.out.element, [&](auto element) {
    launch(combine_slots<decltype(element)::value>, {dim3(blocks_for(strips, kThreads)), kThreads}, stream,
           slots, params, slots_in_row);
  });
}

}  // namespace fp8blk
