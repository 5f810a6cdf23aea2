// The host's side of the kernel for MXFP4 experts with many rows (kernel.cuh). Every size is at least 1.
#pragma once

#include "sm90/mxfp4_gemm/gemm.h"
#include "sm90/mxfp4_gemm/plan/prefill_moe.h"

namespace fp8blk::sm90::mxfp4::prefill_moe {

// Quantized rows, laid out so that a tile's K block is one copy. Within a K block the codes are in the order
// of token_order.cuh, and have wgmma's 128-byte swizzle. The scales are shifted, and at scale_place().
struct BlockedTokens {
  char* codes;    // [K blocks, rows, 128]
  float* scales;  // [K blocks, rows]
  int rows;

  FP8BLK_HOST_DEVICE int64_t index(int block, int row) const { return int64_t{block} * rows + row; }
};

// Rows of one expert that share a pass over its weights.
struct alignas(16) RowTile {
  int expert, row, rows;
  int activated;  // how many CTAs' tiles of the first product are stored
};

struct Agenda {
  enum Counter { kRowTiles, kClaims, kCounters };

  RowTile* row_tiles;
  int* counters;
};

// Which weights the CTAs' tiles have. In the first product, a pair of CTAs has gate and up for one K block of
// the second, and each CTA has those for one half of the reordered block.
struct Tiling {
  static constexpr int kGatedRun = kSlabRows / 4;  // neighbours in such a tile

  int across;  // pairs of tiles
  int inner;   // 0 in the second product

  FP8BLK_HOST_DEVICE int weight_of(int tile, int row) const {
    if (inner == 0) return tile * kWeights + row;
    return row / kSlabRows * inner + tile / 2 * kBlockK + row % kSlabRows / kGatedRun * kGroup +
           tile % 2 * kGatedRun + row % kGatedRun;
  }
};

inline Tiling tiling_of(const GemmShape& shape) {
  return {ceil_div(shape.n, 2 * kWeights), shape.swiglu ? shape.n / 2 : 0};
}

// A tile's *record* has a byte for each weight, its top, and then for each K block a word for each weight,
// its exponents.
constexpr int kTopsBytes = kWeights, kExponentsBytes = 4 * kWeights;
constexpr int kMostDrop = 26;    // below a top
constexpr int kRaise = 13;       // the power of two that a group with the top exponent is multiplied by
constexpr int kScattered = 255;  // in place of a top that would not serve all of the weight's groups

FP8BLK_HOST_DEVICE int64_t record_bytes(int blocks) { return kTopsBytes + int64_t{blocks} * kExponentsBytes; }

inline int64_t records_bytes(const GemmShape& shape) {
  return int64_t{shape.batches} * 2 * tiling_of(shape).across * record_bytes(shape.k_blocks());
}

struct Product {
  GemmParams params;  // its shape and weights; for the second also `out`, with aligned rows of x's type
  BlockedTokens tokens;
  char* records;
};

struct Params {
  Layer layer;  // `x` is bf16 or fp16
  Product up, down;
  Runs runs;  // aligned to kRowMultiple
  Agenda agenda;
  // If the plan gathers: each row's token. `up.tokens.codes` is then [tokens, K blocks, 128], with no
  // swizzle.
  int* row_tokens;
};

// Runs beside the launch in front, which must have waited for all earlier ones.
void launch_make_records(const Product& product, cudaStream_t stream);

// Fills `up.tokens`, `row_tokens` and the agenda.
void launch_prepare_rows(const Params& params, const Plan& plan, cudaStream_t stream);

// Five launches: the sort, the records of each weight, the rows, and both products. No later kernel starts
// before `layer.slots.rows` is final.
void launch_experts(const Params& params, const Plan& plan, cudaStream_t stream);

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
