// The order in which the sm90 kernel for MXFP8 upconverts its own tokens while it multiplies them. Plain C++.
//
// The tokens are cut into rasterization groups, the rows that a wave of tiles reaches, and a rasterization
// group along K into sections. Sections are made in the order in which the tiles need them, in pieces of a
// few rows. A pass ahead of the kernel makes the first ones, the head.
#pragma once

#include "sm90/mxfp8_gemm/plan/variants.h"

namespace fp8blk::sm90::mxfp8 {

constexpr int kSectionK = 512;  // a strip for each lane of a warp
constexpr int kPieceRows = 16;
constexpr int kHeadSections = 2;

class TokenStream {
 public:
  struct Piece {
    int section, row, column;
  };

  TokenStream() = default;

  // `raster_rows` is a multiple of kPieceRows, and K has at least the head's sections.
  TokenStream(const GemmShape& shape, int raster_rows)
      : down_(ceil_div(shape.m, kPieceRows)),
        across_(ceil_div(shape.k, kSectionK)),
        raster_down_(least(raster_rows / kPieceRows, down_)) {}

  int head_rows() const { return raster_down_ * kPieceRows; }
  int sections() const { return ceil_div(down_, raster_down_) * across_; }

  // Those after the head.
  FP8BLK_HOST_DEVICE unsigned pieces() const { return down_ * across_ - kHeadSections * raster_down_; }

  FP8BLK_HOST_DEVICE Piece piece(unsigned index) const {
    index += kHeadSections * raster_down_;
    const unsigned group = index / (raster_down_ * across_), within = index - group * raster_down_ * across_;
    const unsigned height = pieces_in_section(group), section = within / height;
    return {first_section(group) + int(section), int(group * raster_down_ + within % height) * kPieceRows,
            int(section) * kSectionK};
  }

  FP8BLK_HOST_DEVICE int raster_group_of(int row) const {
    return least(row / kPieceRows, down_ - 1) / raster_down_;
  }
  FP8BLK_HOST_DEVICE int first_section(int group) const { return group * across_; }
  FP8BLK_HOST_DEVICE int pieces_in_section(int group) const {
    return least(raster_down_, down_ - group * raster_down_);
  }

 private:
  int down_, across_, raster_down_;  // in pieces
};

}  // namespace fp8blk::sm90::mxfp8
