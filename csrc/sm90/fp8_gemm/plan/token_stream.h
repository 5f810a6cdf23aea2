// The order in which the streaming quantizer makes the tokens, while the GEMM already multiplies the first
// of them. Plain C++.
#pragma once

#include "gemm/params.h"

namespace fp8blk::sm90::fp8 {

constexpr int kPieceRows = 32;  // a piece is these rows of one K block, and has a flag that says it is ready
constexpr int kStreamingWarps = 16;  // on an SM, with a piece each

class TokenStream {
 public:
  struct Piece {
    int row_piece, block;
  };

  TokenStream() = default;

  // The GEMM goes along K through `raster_rows` rows at a time, so the pieces do too.
  TokenStream(const GemmShape& shape, int raster_rows)
      : down_(ceil_div(shape.m, kPieceRows)),
        blocks_(shape.k_blocks()),
        raster_down_(least(ceil_div(raster_rows, kPieceRows), down_)) {}

  int raster_rows() const { return raster_down_ * kPieceRows; }
  FP8BLK_HOST_DEVICE int64_t count() const { return int64_t{down_} * blocks_; }

  // `index` is under 2^31.
  FP8BLK_HOST_DEVICE Piece at(unsigned index) const {
    const unsigned top = index / (raster_down_ * blocks_) * raster_down_,
                   height = least<unsigned>(raster_down_, down_ - top);
    index -= top * blocks_;
    const unsigned left = index / (height * kRun) * kRun, width = least<unsigned>(kRun, blocks_ - left);
    index -= left * height;
    return {int(top + index / width), int(left + index % width)};
  }

  // A piece past the matrix has its last one's flag.
  FP8BLK_HOST_DEVICE int flag_of(Piece piece) const {
    return least(piece.block, blocks_ - 1) * down_ + least(piece.row_piece, down_ - 1);
  }

 private:
  static constexpr unsigned kRun = 4;  // neighbouring K blocks are read together, for DRAM's sake
  int down_, blocks_, raster_down_;
};

}  // namespace fp8blk::sm90::fp8
