// Upconverts a whole weight for the FP8 kernel. A CTA takes a block of 128 x 128, and a thread four groups.
#include "common/launch.cuh"
#include "sm90/mxfp4_gemm/prefill/gemm.h"
#include "sm90/mxfp4_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp4::prefill {
namespace {

struct UpconvertArguments {
  View from, codes, scales;
  const ExponentRecord* records;
  int* redo;
  int n, k, blocks;
  Divisor by_blocks;
};

// K is a multiple of 32. Like the kernel's own upconverting, it overlooks the exponents of groups of zeros.
__global__ void __launch_bounds__(kWeights)
    upconvert_weight(const __grid_constant__ UpconvertArguments args) {
  __shared__ int largest_in_warp[kWeights / 32];
  const int tile = args.by_blocks.divide(blockIdx.x), block = blockIdx.x - tile * args.blocks;
  const int first = tile * kWeights + first_weight_of(threadIdx.x / 4),
            column = block * kBlockK + threadIdx.x % 4 * kGroup;
  const auto exists = [&](int i) { return first + 2 * i < args.n && column < args.k; };
  wait_for_previous_kernel();
  let_next_kernel_start();
  const ExponentRecord& record = args.records[blockIdx.x];
  const uint32_t exponents = record.words[threadIdx.x];
  int top = record.top.exponent;
  uint4 groups[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    groups[i] = exists(i)
                    ? __ldcs(reinterpret_cast<const uint4*>(args.from.row(0, first + 2 * i) + column / 2))
                    : uint4{};
  if (top == kScattered) {
    const auto counts = [&](int i) { return byte_of(exponents, i) < 255 && !holds_zeros(groups[i]); };
#pragma unroll
    for (int i = 0; i < 4; ++i) top = max(top, counts(i) ? int(byte_of(exponents, i)) : 0);
    largest_in_warp[threadIdx.x / 32] = __reduce_max_sync(~0u, top);
    __syncthreads();
    for (const int largest : largest_in_warp) top = max(top, largest);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (counts(i) && top - byte_of(exponents, i) > kMostDrop) args.redo[0] = args.redo[1 + tile / 2] = 1;
    }
  }
  if (threadIdx.x == 0) *reinterpret_cast<float*>(args.scales.at(0, tile, block)) = scale_for_top(top);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Table table = table_for_any(top, byte_of(exponents, i));
    uint4 low, high;
    upconvert(groups[i].x, table, low.x, low.y), upconvert(groups[i].y, table, low.z, low.w);
    upconvert(groups[i].z, table, high.x, high.y), upconvert(groups[i].w, table, high.z, high.w);
    // Neighbours swap a piece, so that each store fills whole sectors.
    const bool odd = threadIdx.x % 2;
    const auto swap = [&](uint32_t& even_gets, uint32_t& odd_gets) {
      const uint32_t got = __shfl_xor_sync(~0u, odd ? odd_gets : even_gets, 1);
      odd_gets = odd ? got : odd_gets, even_gets = odd ? even_gets : got;
    };
    swap(high.x, low.x), swap(high.y, low.y), swap(high.z, low.z), swap(high.w, low.w);
    const int place = column - odd * 16;
    char* to = args.codes.row(0, first + 2 * i) + place;
    if (first + 2 * i < args.n && place < args.k) *reinterpret_cast<uint4*>(to) = low;
    if (first + 2 * i < args.n && place + kGroup < args.k) *reinterpret_cast<uint4*>(to + kGroup) = high;
  }
}

}  // namespace

void launch_upconvert(const GemmParams& params, const Preparation& preparation, const View& codes,
                      const View& scales, cudaStream_t stream) {
  const GemmShape& shape = params.shape;
  launch(upconvert_weight, {dim3(ceil_div(shape.n, kWeights) * shape.k_blocks()), kWeights}, stream,
         UpconvertArguments{params.w, codes, scales, preparation.records, preparation.redo, shape.n, shape.k,
                            shape.k_blocks(), Divisor(shape.k_blocks())});
}

}  // namespace fp8blk::sm90::mxfp4::prefill
