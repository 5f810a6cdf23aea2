// Behind a kernel that does not let it start early, a quantizer of few rows spends a tenth of its time on
// reading its arguments and finding its addresses. These are cut to the least, and the bits stay the same.
#include "common/spread.cuh"
#include "quantize/activation.cuh"
#include "quantize/encode_short.cuh"
#include "quantize/few_rows.h"
#include "quantize/strip_grid.cuh"

namespace fp8blk {
namespace {

constexpr int kGroupLanes = kBlockK / kStrip;

// In the order of need. Strides are in bytes.
struct Arguments {
  const char* x;
  Divisor by_strips;
  uint32_t strips, live_strips;  // in a row; the others only clear spare bytes of packed scales
  uint32_t rows, x_stride;
  bool before_gemm;
  ScaleFormat format;
  Element scale_element;
  uint32_t codes_stride;
  char *codes, *scales;
  uint32_t scale_row_stride, scale_column_stride;
};

template <Element kElement, bool kSwiglu>
__global__ void __launch_bounds__(kStripThreads, 4)
    quantize_few_rows(const __grid_constant__ Arguments args) {
  spread_over_sms(args.rows);
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x, row = args.by_strips.divide(index),
                 strip = index - row * args.strips;
  const bool live = row < args.rows && strip < args.live_strips;
  const auto load = [&](uint32_t from) {
    RawStrip<kElement> raw;
    raw.clear();
    if (live) raw.load_aligned(args.x + uint64_t{row} * args.x_stride + from * uint64_t{sizeof(raw)});
    return raw;
  };
  if (args.before_gemm) let_next_kernel_start();
  wait_for_previous_kernel();
  let_next_kernel_start();

  QuantizedStrip quantized;
  if constexpr (kSwiglu) {
    const auto raw_gate = load(strip), raw_up = load(args.live_strips + strip);
    Strip gate, up;
    raw_gate.to_floats(gate), raw_up.to_floats(up);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) gate[i] = plain_swiglu(gate[i], up[i]);
    quantized = quantize_strip</*kTinyScales=*/false>(gate, kGroupLanes, kDefaultEps, args.format);
  } else {
    quantized = quantize_short_strip(load(strip), args.format);
  }
  if (live) reinterpret_cast<uint4*>(args.codes + uint64_t{row} * args.codes_stride)[strip] = quantized.codes;
  if (row < args.rows && strip % kGroupLanes == 0) {
    const View scales{args.scales, 0, args.scale_row_stride, args.scale_column_stride, args.scale_element};
    store_scale(scales.row(0, row) + scales.scale_offset(strip / kGroupLanes), scales.element,
                live ? quantized.scale : 0.0f);
  }
}

template <Element kElement>
auto kernel_for(bool swiglu) {
  return swiglu ? quantize_few_rows<kElement, true> : quantize_few_rows<kElement, false>;
}

}  // namespace

bool launch_few_rows(const QuantizeParams& params, bool swiglu, cudaStream_t stream) {
  const BlockShape& shape = params.shape;
  const View &x = params.x, &codes = params.codes, &scales = params.scales;
  const uint64_t stride_bits = x.row_stride | codes.row_stride | scales.row_stride | scales.column_stride;
  if (shape.batches > 1 || !shape.suits_strips() || !suits_short_encoder(params) || stride_bits > UINT32_MAX)
    return false;
  const uint32_t strips = strips_in_row(params);
  const int64_t total = shape.rows * strips;
  if (total > kMostSpreadCtas * kStripThreads) return false;
  const int threads = 2 * total > kMostSpreadCtas * kStripThreads ? kStripThreads : kStripThreads / 2;
  launch(x.element == Element::kBFloat16 ? kernel_for<Element::kBFloat16>(swiglu)
                                         : kernel_for<Element::kFloat16>(swiglu),
         {dim3(blocks_for(total, threads)), threads}, stream,
         Arguments{x.data, Divisor(strips), strips, uint32_t(shape.columns / kStrip), uint32_t(shape.rows),
                   uint32_t(x.row_stride), params.before_gemm, params.format, scales.element,
                   uint32_t(codes.row_stride), codes.data, scales.data, uint32_t(scales.row_stride),
                   uint32_t(scales.column_stride)});
  return true;
}

}  // namespace fp8blk
