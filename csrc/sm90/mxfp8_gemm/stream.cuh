// Upconverting the tokens inside the kernel, into global memory and ahead of the tiles (token_stream.h).
//
// Warps draw pieces from one counter, and wait for nothing. So any one CTA would make them all, and the
// kernel cannot deadlock when only some of its CTAs find room.
#pragma once

#include "common/global_memory.cuh"
#include "sm90/mxfp8_gemm/shared_memory.cuh"
#include "sm90/mxfp8_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp8 {

// A warp calls.
__device__ __forceinline__ void upconvert_piece(const Arguments& args, const TokenStream::Piece& piece) {
  constexpr int kDepth = 2;  // rows in flight
  const View &x = args.params.a, &upconverted = args.upconverted.values;
  const int column = piece.column + lane_index() * kStrip;
  // Counts down. Lanes past the row's end only take part in the shuffles.
  int rows = column < args.params.shape.k ? min(args.params.shape.m - piece.row, kPieceRows) : 0;
  const char* from = x.row(0, piece.row) + 2 * int64_t{column};
  char* to = upconverted.row(0, piece.row) + 2 * int64_t{column};

  RawStrip<Element::kBFloat16> raw[kDepth];
  const auto load = [&](int i, bool exists) {
    uint32_t (&words)[8] = raw[i].words;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %9, 0;"
        "  @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%8]; @p ld.global.cs.v4.u32 {%4, %5, %6, %7}, [%8 + "
        "16]; }"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]), "+r"(words[4]), "+r"(words[5]),
          "+r"(words[6]), "+r"(words[7])
        : "l"(from), "r"(uint32_t{exists})
        : "memory");
    from += x.row_stride;
  };
#pragma unroll
  for (int i = 0; i < kDepth; ++i) raw[i].clear(), load(i, i < rows);
#pragma unroll 1
  for (int round = 0; round < kPieceRows / kDepth; ++round, rows -= kDepth) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i, to += upconverted.row_stride) {
      const Bf16Strip strip = quantize_and_upconvert(raw[i]);
      load(i, i + kDepth < rows);
      if (i < rows)
        __stcg(reinterpret_cast<uint4*>(to), strip.even), __stcg(reinterpret_cast<uint4*>(to) + 1, strip.odd);
    }
  }
}

// A warp calls.
__device__ __forceinline__ void stream_tokens(const Arguments& args) {
  const auto draw = [&] { return lane_index() == 0 ? atomicInc(args.upconverted.drawn(), INT32_MAX) : 0; };
  wait_for_previous_kernel();
  for (unsigned index = draw(); (index = __shfl_sync(~0u, index, 0)) < args.stream.pieces();) {
    const TokenStream::Piece piece = args.stream.piece(index);
    upconvert_piece(args, piece);
    index = draw();  // on its way while the release waits for the stores
    __syncwarp();
    if (lane_index() == 0)
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(args.upconverted.made(piece.section))
                   : "memory");
  }
}

// Holds the TMA thread back until the tokens that it is about to load are there.
class StreamReader {
 public:
  __device__ __forceinline__ void start_tile(const Arguments& args, const Tile& tile) {
    const int group = args.stream.raster_group_of(tile.row);
    pieces_ = args.stream.pieces_in_section(group), first_section_ = args.stream.first_section(group);
  }

  __device__ __forceinline__ void await(const Arguments& args, int column) {
    const int section = first_section_ + column / kSectionK;
    // Tiles come in the order of rasterization groups, so a section before the last one seen is of the same
    // rasterization group.
    if (section < max(seen_, kHeadSections)) return;
    while (load_acquire(args.upconverted.made(section)) != pieces_) __nanosleep(100);
    fence_for_tma_loads();
    seen_ = section + 1;
  }

 private:
  int first_section_ = 0, seen_ = 0;
  uint32_t pieces_ = 0;
};

}  // namespace fp8blk::sm90::mxfp8
