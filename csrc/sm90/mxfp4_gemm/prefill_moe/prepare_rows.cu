// Quantizes each token, and writes its scales and codes to the rows of its slots. Codes that are to be
// gathered are written only once. Meanwhile one CTA cuts the experts' rows into tiles.
#include "common/launch.cuh"
#include "quantize/encode_short.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/blocked_tokens.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {
namespace {

constexpr int kThreads = 256, kTokensInCta = kThreads / kBlockStrips;
constexpr int kBatch = kBlockStrips;  // rows that the lanes of a K block look up at once

struct RowArguments {
  View x;
  BlockedTokens tokens;
  const int *slot_rows, *runs;
  Agenda agenda;
  int token_count, k, top_k, tile_rows, ctas_in_block;
  Divisor by_ctas_in_block;
  ScaleFormat format;
  int* row_tokens;
};

// An expert's tiles are of about one size. The experts' order varies from call to call, which changes no
// result.
__device__ __forceinline__ void list_row_tiles(const RowArguments& args) {
  __shared__ int listed;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < args.runs[0]; i += kThreads) {
    const int* run = args.runs + 1 + 3 * i;
    int row = run[0], left = ceil_div(run[1] - row, args.tile_rows);
    for (RowTile* tile = args.agenda.row_tiles + atomicAdd(&listed, left); left > 0; --left, ++tile) {
      const int rows = min(round_up(ceil_div(run[1] - row, left), kRowMultiple), run[1] - row);
      *tile = {run[2], row, rows, 0};
      row += rows;
    }
  }
  __syncthreads();
  if (threadIdx.x < Agenda::kCounters)
    args.agenda.counters[threadIdx.x] = threadIdx.x == Agenda::kRowTiles ? listed : 0;
}

template <Element kElement>
__global__ void __launch_bounds__(kThreads, 6) prepare_rows(const __grid_constant__ RowArguments args) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (blockIdx.x == 0) return list_row_tiles(args);
  // The CTAs fill one K block of all rows before the next, so neighbouring rows leave L2 together.
  const int block = args.by_ctas_in_block.divide(blockIdx.x - 1), strip = threadIdx.x % kBlockStrips;
  const int own_token =
      (blockIdx.x - 1 - block * args.ctas_in_block) * kTokensInCta + threadIdx.x / kBlockStrips;
  const bool is_live = own_token < args.token_count;
  const int token = is_live ? own_token : 0;
  const auto look_up = [&](int choice) {
    return is_live && choice < args.top_k ? args.slot_rows[token * args.top_k + choice] : -1;
  };
  int own_row = look_up(strip);
  RawStrip<kElement> raw;
  const char* from = args.x.at(0, token, block * kBlockK);
  if (const int left = args.k - block * kBlockK; left >= kBlockK && args.x.has_aligned_rows(2)) {
    load_reordered(raw.words, from, strip);
  } else {
    raw.clear();
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      if (const int column = source_of(strip, i); column < left)
        raw.words[i / 2] |= *reinterpret_cast<const uint16_t*>(from + column * args.x.column_stride)
                            << i % 2 * 16;
    }
  }
  const QuantizedStrip made = quantize_short_strip(raw, args.format);
  const bool is_gathered = args.row_tokens != nullptr;
  if (is_gathered && is_live) {
    char* to = args.tokens.codes + (int64_t{token} * ceil_div(args.k, kBlockK) + block) * kBlockK;
    reinterpret_cast<uint4*>(to)[strip] = made.codes;
  }
  for (int first = 0; first < args.top_k; first += kBatch, own_row = look_up(first + strip)) {
    if (own_row >= 0) *scale_in(args.tokens, block, own_row) = shifted(made.scale);
    if (is_gathered) {
      if (own_row >= 0 && block == 0) args.row_tokens[own_row] = token;
      continue;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int row = __shfl_sync(~0u, own_row, i, kBatch); row >= 0)
        *strip_in(args.tokens, block, row, strip) = made.codes;
    }
  }
}

}  // namespace

void launch_prepare_rows(const Params& params, const Plan& plan, cudaStream_t stream) {
  const Layer& layer = params.layer;
  const GemmShape& shape = params.up.params.shape;
  const int ctas_in_block = ceil_div(layer.slots.tokens, kTokensInCta);
  launch(layer.x.element == Element::kBFloat16 ? prepare_rows<Element::kBFloat16>
                                               : prepare_rows<Element::kFloat16>,
         {dim3(1 + ctas_in_block * shape.k_blocks()), kThreads}, stream,
         RowArguments{layer.x, params.up.tokens, layer.slots.rows, params.runs.list, params.agenda,
                      layer.slots.tokens, shape.k, layer.slots.top_k, plan.tile_rows, ctas_in_block,
                      Divisor(ctas_in_block), layer.scale_format, params.row_tokens});
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
