// The host's side of the general sm90 kernel for MXFP4 weights (kernel.cuh). Every size is at least 1.
#pragma once

#include <cuda_runtime_api.h>

#include "moe/moe.h"
#include "sm90/mxfp4_gemm/plan/plan.h"

namespace fp8blk::sm90::mxfp4 {

constexpr int kLineBytes = 128;  // of L2

// A weight's exponents.
struct Exponents {
  Exponents() = default;
  explicit Exponents(const GemmParams& params)
      : view(params.w_scales), rows(params.shape.n), groups(ceil_div(params.shape.k, kGroup)) {
    const int64_t bits =
        reinterpret_cast<uintptr_t>(view.data) | view.row_stride | view.batch_stride | groups;
    const bool dense = view.column_stride == bytes_of(view.element);
    piece_bytes = dense && bits % 4 == 0 ? 4 : dense && bits % 2 == 0 ? 2 : 1;
  }

  View view;
  int rows, groups;
  int piece_bytes;  // that one aligned load can take, in every row
};

// Tokens as the kernel takes them: rows of whole K blocks, whose codes lie in the order of token_order.cuh,
// and fp32 scales for all of their groups.
struct Tokens {
  View codes, scales;
  // Sums that are relative to a weight's exponent must not overflow. The quantizer's scales are never tiny,
  // so they may be stored divided by 2 to this power. Given scales may be anything, and are stored as they
  // are.
  int shift = 0;
  bool reorders_scales = false;  // among their rows, as scale_place() has them
  View largest_scales{};         // optional, with given scales: the largest magnitude in each row
};

constexpr int kScaleShift = 48;

// Where the parts of split tiles hand over their sums: Plan::exchanged_sums() floats.
struct Exchange {
  float* sums = nullptr;
  int64_t count = 0;
};

// Two launches. The first makes `tokens` from `params.a`, which holds codes, or floats to be quantized.
void launch_product(const GemmParams& params, const Tokens& tokens, const Exchange& exchange,
                    const Plan& plan, cudaStream_t stream);

// Neighbours in the sorted order of the slots, which chose the same expert and share a pass over its weights.
struct alignas(16) SlotGroup {
  int expert, first_row, rows;
  int has_siblings;  // other slot groups read the same weights
};

struct Agenda {
  int* counts;  // of the slot groups, and of the claims made so far
  SlotGroup* slot_groups;
  int* activated;  // for each slot group, how many tiles of the first product are stored
  int* slots;      // of each row
};

struct ExpertsParams {
  Layer layer;  // `x` is bf16 or fp16
  GemmParams up,
      down;  // their shapes and weights. `down.out` has aligned rows of x's type, one for each slot
  Tokens tokens, hidden;  // a row for each slot, but `tokens` for each token unless the plan sorts them
  Runs runs;              // only if the plan sorts first
  Agenda agenda;
  Exchange exchange;  // the first product's, and then the second's
};

// A row of `hidden.scales` fills whole lines of L1, so that no reader caches a neighbour that is yet to be
// written.
constexpr int kScaleRowMultiple = 32;

// Two launches, and the sort if that comes first. No later kernel starts before `layer.slots.rows` is final.
void launch_experts(const ExpertsParams& params, const ExpertsPlan& plan, cudaStream_t stream);

}  // namespace fp8blk::sm90::mxfp4
