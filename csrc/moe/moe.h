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
  View expert_map;    // optional, int32: the expert that each id names
  int mapped_ids = 0;
};

// All that a layer has besides its weights. Each product is rounded to x's type. Then come the routing
// weight, if it is on the input, and the bias, in fp32.
struct Layer {
  Slots slots;
  View x;
  Activation activation;
  View up_bias, down_bias;   // optional, a row for each expert
  ScaleFormat scale_format;  // of the activations: kFloat32 or kPowerOfTwo
  bool weight_on_input;
};

// Where the sort puts the rows.
struct Runs {
  int* list;           // as GemmShape::listed_runs has it, for the experts that have slots
  int* used_rows;      // up to the last run's end, gaps included
  float* row_weights;  // optional: each row's routing weight
  int* row_experts;    // optional: each row's expert
  int alignment;       // of each run's first row
};

// Writes slots.rows and the runs. The order within an expert varies from call to call, which changes no
// result: a row's product does not depend on its place. No later kernel starts before all earlier ones have
// ended.
void launch_sort_slots(const Slots& slots, const Runs& runs, cudaStream_t stream);

// Quantizes each token once, and writes it to the rows of all its slots. The shape suits strips, or has one
// group in a row. No later kernel starts before the sort has ended, so each may read what that wrote before
// its own wait.
void launch_quantize_to_slots(const Slots& slots, const QuantizeParams& params, cudaStream_t stream);

struct CombineParams {
  View products;  // a row for each slot
  View out;       // a row for each token, or for each slot when not summing; of the same type
  int columns;
  float factor;
  bool apply_weights, sum;
  View bias;                       // optional, a row for each expert: added before the weight
  int product_rows = INT32_MAX;    // a slot whose row is outside these adds nothing
  bool slots_are_settled = false;  // final before this kernel can start, so it may read them before its wait
};

void launch_combine_slots(const Slots& slots, const CombineParams& params, cudaStream_t stream);

}  // namespace fp8blk
