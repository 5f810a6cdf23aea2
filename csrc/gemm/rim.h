// The rim is the few rows of a dense product that are left past its last whole row of tiles. In the rimmed
// variants they get no tiles of their own, which could cost a further wave: other tiles take them along, and
// multiply them with weights that they have loaded anyway. Plain C++.
#pragma once

#include "gemm/sm90_variants.h"

namespace fp8blk::sm90 {

// What one tile takes along: some of the rim's rows, against kSlabRows of the tile's weights.
struct RimPiece {
  int row, rows;     // it has none unless rows > 0
  int first_weight;  // within the tile; the last slab may overlap the one before it
  int own_weight;    // those before this are another piece's to store
};

struct Rim {
  int begin, end;

  // Down a column of tiles the pieces go through the slabs, and then on to the next rows.
  FP8BLK_HOST_DEVICE RimPiece piece(int tile_tokens, int tile_weights, int tile_row) const {
    const unsigned slabs = ceil_div(tile_weights, kSlabRows), index = unsigned(tile_row) / tile_tokens;
    const int skipped = index / slabs * kRimRows, weight = index % slabs * kSlabRows;
    const int rows = least(end - begin - skipped, kRimRows);
    return {rows > 0 ? begin + skipped : begin, rows, least(weight, tile_weights - kSlabRows), weight};
  }

  constexpr bool fits(const Variant& variant) const {
    return end - begin <= begin / variant.tokens / ceil_div(variant.weights, kSlabRows) * kRimRows;
  }
};

}  // namespace fp8blk::sm90
