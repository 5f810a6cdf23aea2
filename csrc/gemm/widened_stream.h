// The order in which the sm90 kernel for MXFP8 widens its own tokens while it multiplies them. Plain C++.
//
// The tokens are cut into bands, the rows that a wave of tiles reaches, and a band along K into sections.
// Sections are made in the order in which the tiles need them, in pieces of a few rows. A pass ahead of the
// kernel makes the first ones, the head.
#pragma once

#include "gemm/widened_variants.h"

namespace fp8blk::sm90::widened {

constexpr int kSectionK = 512;  // a strip for each lane of a warp
constexpr int kPieceRows = 16;
constexpr int kHeadSections = 2;

class TokenStream {
 public:
  struct Piece {
    int section, row, column;
  };

  TokenStream() = default;

  // `band_rows` is a multiple of kPieceRows, and K has at least the head's sections.
  TokenStream(const GemmShape& shape, int band_rows)
      : down_(ceil_div(shape.m, kPieceRows)),
        across_(ceil_div(shape.k, kSectionK)),
        band_down_(least(band_rows / kPieceRows, down_)) {}

  int head_rows() const { return band_down_ * kPieceRows; }
  int sections() const { return ceil_div(down_, band_down_) * across_; }

  // Those after the head.
  FP8BLK_HOST_DEVICE unsigned pieces() const { return down_ * across_ - kHeadSections * band_down_; }

  FP8BLK_HOST_DEVICE Piece piece(unsigned index) const {
    index += kHeadSections * band_down_;
    const unsigned band = index / (band_down_ * across_), within = index - band * band_down_ * across_;
    const unsigned height = pieces_in_section(band), section = within / height;
    return {first_section(band) + int(section), int(band * band_down_ + within % height) * kPieceRows,
            int(section) * kSectionK};
  }

  FP8BLK_HOST_DEVICE int band_of(int row) const { return least(row / kPieceRows, down_ - 1) / band_down_; }
  FP8BLK_HOST_DEVICE int first_section(int band) const { return band * across_; }
  FP8BLK_HOST_DEVICE int pieces_in_section(int band) const {
    return least(band_down_, down_ - band * band_down_);
  }

 private:
  int down_, across_, band_down_;  // in pieces
};

}  // namespace fp8blk::sm90::widened
