// The steps of a mixture-of-experts layer around its two grouped products. A slot is one of a token's
// top_k choices; the products see the slots as rows, sorted by expert. Each call is one launch.
#pragma once

#include "quantize/quantize.h"

namespace fp8blk {

constexpr int kMaxExperts = 8192;  // the sort keeps a counter for each in shared memory

struct Slots {
  int tokens, top_k, experts;
  View ids, weights;  // [tokens, top_k]
  int* rows;          // each slot's row, or -1 when its id names no expert
};

// Writes slots.rows, each expert's end row, and optionally each row's routing weight. The order within an
// expert varies from call to call, which changes no result: a row's product does not depend on its place.
void launch_sort_slots(const Slots& slots, int* offsets, float* row_weights, cudaStream_t stream);

// Quantizes each token once, and writes it to the rows of all its slots.
void launch_quantize_to_slots(const Slots& slots, const QuantizeParams& params, cudaStream_t stream);

struct CombineParams {
  View products;  // a row for each slot
  View out;       // a row for each token, or for each slot when not summing; of the same type
  int columns;
  float factor;
  bool apply_weights, sum;
};

void launch_combine_slots(const Slots& slots, const CombineParams& params, cudaStream_t stream);

}  // namespace fp8blk
