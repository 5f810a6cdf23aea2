// Rearranges a weight's exponents into the tiles' records, and finds each row's top.
#include "common/launch.cuh"
#include "sm90/mxfp4_gemm/exponents.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/moe.h"

namespace fp8blk::sm90::mxfp4::prefill_moe {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 4;       // of a thread
constexpr int kMostLanes = 8;  // that share them, and take their K blocks in turn
constexpr uint32_t kLargestTop =
    254 + kRaise - kScaleShift;  // whose scale, with the tokens' shift, is finite

struct RecordArguments {
  Exponents exponents;
  View codes;
  char* records;
  Tiling tiling;
  int k, blocks, tiles;
  int lanes_log2;
  Divisor by_tiles_in_expert;
};

// A group of zeros is the same with any finite exponent, so it gets the top in place of one that lies too far
// below. Says whether any other group lies there.
__device__ __noinline__ bool lift_groups_of_zeros(const RecordArguments& args, const char* codes,
                                                  uint8_t* exponents, int first_block, int top) {
  for (int block = first_block; block < args.blocks; block += 1 << args.lanes_log2) {
    for (int i = 0; i < 4; ++i) {
      uint8_t& exponent = exponents[int64_t{block} * kExponentsBytes + i];
      if (top - exponent <= kMostDrop) continue;
      const int group = 4 * block + i, left = args.k - group * kGroup;
      if (left > 0 && (left < kGroup || !holds_zeros(__ldcg(reinterpret_cast<const uint4*>(codes) + group))))
        return true;
      exponent = top;
    }
  }
  return false;
}

template <class Piece>
__global__ void __launch_bounds__(kThreads, 4) make_records(const __grid_constant__ RecordArguments args) {
  constexpr int kBatch = sizeof(Piece);  // K blocks whose loads overlap
  let_next_kernel_start();
  const int lanes = 1 << args.lanes_log2, first_block = threadIdx.x & (lanes - 1);
  const int64_t first_row = ((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> args.lanes_log2) * kRows;
  const int tile = first_row / kWeights, row = first_row % kWeights;
  if (tile < args.tiles) {
    const int expert = args.by_tiles_in_expert.divide(tile);
    const int weight = args.tiling.weight_of(tile - expert * 2 * args.tiling.across, row);
    char* record = args.records + tile * record_bytes(args.blocks);
    auto* exponents = reinterpret_cast<uint8_t*>(record + kTopsBytes + 4 * row);
    ExponentRange ranges[kRows];
    const char* rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = exponent_row(args.exponents, weight + i, expert);
#pragma unroll 1
    for (int first = first_block; first < args.blocks; first += kBatch * lanes) {
      ExponentWord loaded[kBatch][kRows] = {};
#pragma unroll
      for (int j = 0; j < kBatch && first + j * lanes < args.blocks; ++j) {
        const ExponentColumn<Piece> column(args.exponents, first + j * lanes);
#pragma unroll
        for (int i = 0; i < kRows; ++i) loaded[j][i] = column.template load</*kPastL1=*/true>(rows[i]);
      }
#pragma unroll
      for (int j = 0; j < kBatch && first + j * lanes < args.blocks; ++j) {
        uint32_t words[kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i) ranges[i].add(words[i] = loaded[j][i].joined());
        *reinterpret_cast<uint4*>(exponents + int64_t{first + j * lanes} * kExponentsBytes) = {
            words[0], words[1], words[2], words[3]};
      }
    }
    uint32_t tops = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      ranges[i].join_lanes(1, lanes);
      const uint32_t top = ranges[i].top();
      const bool is_scattered =
          top > kLargestTop ||
          (top - ranges[i].bottom() > kMostDrop &&
           lift_groups_of_zeros(args, args.codes.row(expert, min(weight + i, args.exponents.rows - 1)),
                                exponents + 4 * i, first_block, top));
      tops |= (is_scattered ? kScattered : top) << 8 * i;
    }
    for (int distance = 1; distance < lanes; distance *= 2) tops |= __shfl_xor_sync(~0u, tops, distance);
    if (first_block == 0) *reinterpret_cast<uint32_t*>(record + row) = tops;
  }
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();  // the next kernel waits only for this one
}

}  // namespace

void launch_make_records(const Product& product, cudaStream_t stream) {
  const GemmShape& shape = product.params.shape;
  const Tiling tiling = tiling_of(shape);
  const int tiles = shape.batches * 2 * tiling.across;
  const int lanes_log2 = std::bit_width(unsigned(least(shape.k_blocks(), kMostLanes) - 1));
  const RecordArguments args{Exponents(product.params),
                             product.params.w,
                             product.records,
                             tiling,
                             shape.k,
                             shape.k_blocks(),
                             tiles,
                             lanes_log2,
                             Divisor(2 * tiling.across)};
  const int bytes = args.exponents.piece_bytes;
  launch(bytes == 4   ? make_records<uint32_t>
         : bytes == 2 ? make_records<uint16_t>
                      : make_records<uint8_t>,
         {dim3(blocks_for(int64_t{tiles} * (kWeights / kRows) << lanes_log2, kThreads)), kThreads}, stream,
         args);
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
