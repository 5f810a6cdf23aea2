// The M tail is the few rows of a dense product that are left past its last whole row of tiles. In the M-tail
// variants they get no tiles of their own, which could cost a further wave: other tiles take them along, and
// multiply them with weights that they have loaded anyway. Plain C++.
#pragma once

#include "sm90/fp8_gemm/plan/variants.h"

namespace fp8blk::sm90::fp8 {

// What one tile takes along: some of the M tail's rows, against kSlabRows of the tile's weights.
struct MTailSlice {
  int row, rows;     // it has none unless rows > 0
  int first_weight;  // within the tile; the last slab may overlap the one before it
  int own_weight;    // those before this are another slice's to store
};

struct MTail {
  int begin, end;

  // Down a column of tiles the slices go through the slabs, and then on to the next rows.
  FP8BLK_HOST_DEVICE MTailSlice slice(int tile_tokens, int tile_weights, int tile_row) const {
    const unsigned slabs = ceil_div(tile_weights, kSlabRows), index = unsigned(tile_row) / tile_tokens;
    const int skipped = index / slabs * kMTailRows, weight = index % slabs * kSlabRows;
    const int rows = least(end - begin - skipped, kMTailRows);
    return {rows > 0 ? begin + skipped : begin, rows, least(weight, tile_weights - kSlabRows), weight};
  }

  constexpr bool fits(const Variant& variant) const {
    return end - begin <= begin / variant.tokens / ceil_div(variant.weights, kSlabRows) * kMTailRows;
  }
};

}  // namespace fp8blk::sm90::fp8
