// The launches before the MXFP4 kernel for many rows: its records of exponents, and its list of row tiles.
#include "common/launch.cuh"
#include "gemm/tile_scheduler.h"
#include "sm90/mxfp4_gemm/exponents.cuh"
#include "sm90/mxfp4_gemm/prefill/gemm.h"

namespace fp8blk::sm90::mxfp4::prefill {
namespace {

constexpr int kRecordBlocks = 8, kRecordThreads = kRecordBlocks * kWeights / 4;  // of a CTA

struct RecordArguments {
  Exponents exponents;
  ExponentRecord* records;
  int* redo;
  int blocks, chunks, tiles;
  Divisor by_chunks, by_tiles;
  bool is_settled;
};

// A thread makes the words of one quad in one K block.
template <class Piece>
__global__ void __launch_bounds__(kRecordThreads) make_records(const __grid_constant__ RecordArguments args) {
  __shared__ uint32_t extremes[kRecordThreads / 32][kRecordBlocks];
  if (!args.is_settled) wait_for_previous_kernel();
  let_next_kernel_start();
  const int index = args.by_chunks.divide(blockIdx.x), batch = args.by_tiles.divide(index);
  const int tile = index - batch * args.tiles, own = threadIdx.x % kRecordBlocks,
            quad = threadIdx.x / kRecordBlocks;
  const int block = (blockIdx.x - index * args.chunks) * kRecordBlocks + own, weight = first_weight_of(quad);
  const int first = tile * kWeights + weight;
  const ExponentColumn<Piece> column(args.exponents, block);
  uint32_t words[4];
  ExponentRange range;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    range.add(words[i] =
                  column.template load</*kPastL1=*/true>(exponent_row(args.exponents, first + 2 * i, batch))
                      .joined());
  range.join_lanes(kRecordBlocks, 32);
  extremes[threadIdx.x / 32][own] = range.top() * 0x0101 + range.bottom() * 0x01010000;
  __syncthreads();
  if (args.redo != nullptr && block == 0 && quad == 0) args.redo[0] = args.redo[1 + tile / 2] = 0;
  if (block < args.blocks) {
    ExponentRecord& record = args.records[int64_t{index} * args.blocks + block];
    // From a word for each weight to one for each group.
    const uint32_t lows[] = {permute(words[0], words[1], 0x5140), permute(words[2], words[3], 0x5140)};
    const uint32_t highs[] = {permute(words[0], words[1], 0x7362), permute(words[2], words[3], 0x7362)};
    reinterpret_cast<uint4*>(record.words)[quad] = {
        permute(lows[0], lows[1], 0x5410), permute(lows[0], lows[1], 0x7632),
        permute(highs[0], highs[1], 0x5410), permute(highs[0], highs[1], 0x7632)};
    if (quad < 2) {
      ExponentRange all;
      for (const auto& in_warp : extremes) all.add(in_warp[own]);
      all.join_lanes(1, 1);
      const bool fits = all.lies_under(all.top()) && all.top() < 255;
      // With the padding after the top, so that memory gets whole sectors.
      reinterpret_cast<uint4*>(&record.top)[quad] = {fits ? all.top() : uint32_t(kScattered),
                                                     __float_as_uint(scale_for_top(all.top()))};
    }
  }
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();  // the next kernel waits only for this one
}

constexpr int kListingThreads = 256, kSlabs = kTokens / kSlabRows;

// Cuts each batch's slabs into tiles of about one size. But two slabs take as long as three, so a single one
// that is left over stays alone. The tiles' order varies from call to call, which changes no result. Only
// ranges of rows that overlap, as wrong offsets give, can exceed the capacity.
__global__ void __launch_bounds__(kListingThreads)
    list_row_tiles(const __grid_constant__ TileScheduler scheduler, const RowTiles tiles) {
  __shared__ unsigned long long listed;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int batch = threadIdx.x, batches = scheduler.batches(); batch < batches; batch += kListingThreads) {
    auto [row, end] = scheduler.rows_of(batch);
    const int weight = scheduler.weight_of(batch);
    int own = ceil_div(end - row, kTokens);
    for (auto index = atomicAdd(&listed, own); own > 0 && index < tiles.capacity; --own, ++index) {
      const int slabs = ceil_div(end - row, kSlabRows);
      const int rows = min(slabs % kSlabs == 1 ? kTokens : ceil_div(slabs, own) * kSlabRows, end - row);
      tiles.list[index] = {weight, row, rows};
      row += rows;
    }
  }
  __syncthreads();
  if (threadIdx.x < RowTiles::kCounters)
    tiles.counters[threadIdx.x] =
        threadIdx.x == RowTiles::kListed ? least<int64_t>(listed, tiles.capacity) : 0;
}

}  // namespace

void launch_make_records(const GemmParams& params, const Preparation& preparation, bool is_settled,
                         cudaStream_t stream) {
  const GemmShape& shape = params.shape;
  const int chunks = ceil_div(shape.k_blocks(), kRecordBlocks), tiles = tiles_across(shape);
  const RecordArguments args{
      Exponents(params), preparation.records, preparation.redo, shape.k_blocks(), chunks, tiles,
      Divisor(chunks),   Divisor(tiles),      is_settled};
  const int bytes = args.exponents.piece_bytes;
  launch(bytes == 4   ? make_records<uint32_t>
         : bytes == 2 ? make_records<uint16_t>
                      : make_records<uint8_t>,
         {dim3(shape.batches * tiles * chunks), kRecordThreads}, stream, args);
}

void launch_list_row_tiles(const GemmParams& params, const RowTiles& tiles, cudaStream_t stream) {
  launch(list_row_tiles, {dim3(1), kListingThreads}, stream,
         TileScheduler(params.shape, {kTokens, kWeights, 1, 2, 1}, params.rows), tiles);
}

}  // namespace fp8blk::sm90::mxfp4::prefill
