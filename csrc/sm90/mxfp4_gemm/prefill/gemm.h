// The host's side of the MXFP4 kernel for many rows (kernel.cuh). Every size is at least 1.
#pragma once

#include <cuda_runtime_api.h>

#include "sm90/mxfp4_gemm/plan/prefill.h"

namespace fp8blk::sm90::mxfp4::prefill {

// Rows that share a pass over one weight.
struct alignas(16) RowTile {
  int batch, row, rows;
};

// The row tiles of products whose rows are counted on the GPU.
struct RowTiles {
  enum Counter { kListed, kClaims, kCounters };

  RowTile* list = nullptr;
  int* counters = nullptr;
  int capacity = 0;
};

// What the upconversion of a tile's K block is relative to.
struct alignas(8) Top {
  int exponent;  // the largest, or kScattered if some lie too far below that
  float scale;
};
constexpr int kScattered = -1;

// The exponents of a tile's K block, as the upconverting threads take them: a word for each.
struct alignas(32) ExponentRecord {
  uint32_t words[kWeights];
  Top top;
};

// The rows are shuffled so that a math thread's 16 sums of each half are of neighbouring weights: weight
// 16 q + 2 f + i becomes row 8 f + 2 q + i. So a quad of upconverting threads has every other weight from
// this.
FP8BLK_HOST_DEVICE int first_weight_of(int quad) {
  return quad / 16 * kHalfRows + quad % 8 / 2 * 16 + quad / 8 % 2 * 8 + quad % 2;
}

inline int tiles_across(const GemmShape& shape) { return 2 * ceil_div(shape.n, 2 * kWeights); }
inline int64_t count_records(const GemmShape& shape) {
  return int64_t{shape.batches} * tiles_across(shape) * shape.k_blocks();
}

// What the launches before a product make.
struct Preparation {
  ExponentRecord* records;
  RowTiles tiles{};     // unless the routing is dense
  int* redo = nullptr;  // optional: whether any weights are to be multiplied, and whether each item's are
};

// If `is_settled`, the launch in front has waited for all earlier ones and writes nothing that these read, so
// they run beside it.
void launch_make_records(const GemmParams& params, const Preparation& preparation, bool is_settled,
                         cudaStream_t stream);
// Fills the list from `params.rows`, and zeroes the claims.
void launch_list_row_tiles(const GemmParams& params, const RowTiles& tiles, cudaStream_t stream);

// Upconverts one weight to e4m3 with a scale for each 128 x 128 block. It sets `redo` for the tiles in which
// that would round, and whose codes are then wrong.
void launch_upconvert(const GemmParams& params, const Preparation& preparation, const View& codes,
                      const View& scales, cudaStream_t stream);

// Whether TMA can load these scales of `rows` tokens, four at a time.
inline bool takes_scales(const View& scales, int rows) {
  return rows % 4 == 0 && scales.element == Element::kFloat32 && scales.row_stride == 4 &&
         (reinterpret_cast<uintptr_t>(scales.data) | scales.batch_stride | scales.column_stride) % 16 == 0;
}

// `params.a` holds codes.
void launch_product(const GemmParams& params, const Plan& plan, const Preparation& preparation,
                    cudaStream_t stream);

}  // namespace fp8blk::sm90::mxfp4::prefill
