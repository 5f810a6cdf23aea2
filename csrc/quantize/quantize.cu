// Plain quantization: a thread for each strip when groups are the usual ones or the scale is given, and a CTA
// for each block otherwise.
#include "common/spread.cuh"
#include "quantize/encode_short.cuh"
#include "quantize/few_rows.h"
#include "quantize/strip_grid.cuh"

namespace fp8blk {
namespace {

template <Element kElement, bool kRegular>
__global__ void __launch_bounds__(kStripThreads, kRegular ? 8 : 4)
    quantize_strips(const __grid_constant__ QuantizeParams params, int strips) {
  const auto rows_of = [&](int64_t) { return params.shape.rows; };
  for_each_strip<kRegular>(params.shape.batches, strips, rows_of, [&](const StripPlace& place) {
    const StripSource<kElement, kRegular> source(params.x, place, params.shape.columns);
    begin_quantizing(params);
    Strip values;
    source.load().to_floats(values);
    store_strip<kRegular>(params, place, quantize_strip<kRegular>(params, values));
  });
}

// The usual case of all, unless the rows are few.
template <Element kElement>
__global__ void __launch_bounds__(kStripThreads, 8)
    quantize_short_strips(const __grid_constant__ QuantizeParams params, int strips) {
  const auto rows_of = [&](int64_t) { return params.shape.rows; };
  for_each_strip<true>(params.shape.batches, strips, rows_of, [&](const StripPlace& place) {
    const StripSource<kElement, true> source(params.x, place, params.shape.columns);
    const StripTarget target(params, place);
    begin_quantizing(params);
    target.store(params, quantize_short_strip(source.load(), params.format));
  });
}

// Magnitudes are ordered as their bits are, with NaN on top.
__device__ __forceinline__ float max_over_cta(float magnitude) {
  __shared__ uint32_t of_warps[32];
  const auto over_warp = [](uint32_t bits) { return __reduce_max_sync(~0u, bits); };
  const uint32_t of_warp = over_warp(__float_as_uint(magnitude));
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return __uint_as_float(over_warp(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0));
}

// One of the blocks that share a scale, cut off at the matrix's edges.
struct Block {
  int64_t batch, block_row, group;
  int64_t top, bottom, left, right;

  __device__ __forceinline__ Block(const BlockShape& shape, int64_t batch, int64_t block_row, int64_t group)
      : batch(batch),
        block_row(block_row),
        group(group),
        top(block_row * shape.block_rows),
        bottom(min(top + shape.block_rows, shape.rows)),
        left(group * shape.block_columns),
        right(min(left + shape.block_columns, shape.columns)) {}
};

// The whole CTA calls.
__device__ __forceinline__ void store_block_scale(const QuantizeParams& params, const Block& block,
                                                  float scale) {
  const View& scales = params.scales;
  if (scales.element == Element::kFloat32) {
    if (threadIdx.x == 0)
      store_scale(scales.at(block.batch, block.block_row, block.group), scales.element, scale);
    return;
  }
  // The last group also clears spare bytes.
  const int64_t end = round_up(block.group + 1, block.right == params.shape.columns ? 4 : 1);
#pragma unroll 1
  for (int64_t row = block.top + threadIdx.x; row < block.bottom; row += blockDim.x) {
#pragma unroll 1
    for (int64_t group = block.group; group < end; ++group) {
      store_scale(scales.row(block.batch, row) + scales.scale_offset(group), scales.element,
                  group == block.group ? scale : 0.0f);
    }
  }
}

// Compares bits too, and those of 16-bit values two at a time.
template <Element kElement, int kCount>
__device__ __forceinline__ float largest_magnitude(const RawStrip<kElement> (&strips)[kCount]) {
  constexpr bool kPairs = bytes_of(kElement) == 2;
  uint32_t bits = 0;
#pragma unroll
  for (const RawStrip<kElement>& strip : strips) {
#pragma unroll
    for (const uint32_t word : strip.words)
      bits = kPairs ? __vmaxu2(bits, word & 0x7FFF7FFF) : max(bits, word & 0x7FFFFFFF);
  }
  return bits_to_float(kPairs ? max(bits >> 16, bits & 0xFFFF) : bits, kElement);
}

constexpr int kMostHeldStrips = 4;
constexpr int kMostBlockThreads = 1024;

// Reads a block once, into registers: kHeld strips for each thread. The block of a per-token scale is a row.
// `strips_across` divides by the strips in a block's row.
template <Element kElement, int kHeld>
__global__ void __launch_bounds__(kMostBlockThreads / (kElement == Element::kFloat32 ? 2 : 1))
    quantize_held_blocks(const __grid_constant__ QuantizeParams params, Divisor strips_across) {
  const Block block(params.shape, blockIdx.z, blockIdx.x, blockIdx.y);
  const int rows = block.bottom - block.top, columns = block.right - block.left;
  const char* x = params.x.at(block.batch, block.top, block.left);
  char* codes = params.codes.row(block.batch, block.top) + block.left;
  const auto for_each_held = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int strip = i * blockDim.x + threadIdx.x, row = strips_across.divide(strip);
      const int column = strip * kStrip - row * int(params.shape.block_columns);
      if (row < rows && column < columns) f(i, row, column);
    }
  };

  RawStrip<kElement> raw[kHeld];
#pragma unroll
  for (auto& strip : raw) strip.clear();
  begin_quantizing(params);
  for_each_held([&](int i, int row, int column) {
    raw[i].load_aligned(x + row * params.x.row_stride + column * bytes_of(kElement));
  });
  const float scale = scale_for(max_over_cta(largest_magnitude(raw)), params.eps, params.format);
  for_each_held([&](int i, int row, int column) {
    Strip values;
    raw[i].to_floats(values);
    *reinterpret_cast<uint4*>(codes + row * params.codes.row_stride + column) =
        encode_strip</*kTinyScales=*/false>(values, scale);
  });
  store_block_scale(params, block, scale);
}

// Any block, in two passes. `lanes` threads, a power of two, go along each of its rows.
__global__ void __launch_bounds__(kMostBlockThreads)
    quantize_blocks(const __grid_constant__ QuantizeParams params, int lanes) {
  const BlockShape& shape = params.shape;
  const int64_t across = shape.groups(), down = ceil_div(shape.rows, shape.block_rows);
  wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < shape.batches * down * across; index += gridDim.x) {
    const Block block(shape, index / across / down, index / across % down, index % across);
    const auto for_each_value = [&](auto f) {
      for (int64_t row = block.top + threadIdx.x / lanes; row < block.bottom; row += blockDim.x / lanes) {
        for (int64_t column = block.left + threadIdx.x % lanes; column < block.right; column += lanes) {
          f(row, column, load_float(params.x.at(block.batch, row, column), params.x.element));
        }
      }
    };

    float amax = 0;
    for_each_value([&](int64_t, int64_t, float value) { amax = max_or_nan(amax, fabsf(value)); });
    const float scale = scale_for(max_over_cta(amax), params.eps, params.format);
    for_each_value([&](int64_t row, int64_t column, float value) {
      params.codes.row(block.batch, row)[column] = encode(value, scale);
    });
    store_block_scale(params, block, scale);
  }
}

template <Element kElement, bool kRegular, bool kSpread = false>
__global__ void __launch_bounds__(kStripThreads, kRegular ? 6 : 4)
    quantize_with_scale(const __grid_constant__ QuantizeParams params, int strips) {
  if constexpr (kSpread) spread_over_sms(strips);
  const auto rows_of = [&](int64_t) { return params.shape.rows; };
  for_each_strip<kRegular>(params.shape.batches, strips, rows_of, [&](const StripPlace& place) {
    const StripSource<kElement, kRegular> source(params.x, place, params.shape.columns);
    const StripTarget target(params, place);
    begin_quantizing(params);
    const RawStrip<kElement> raw = source.load();
    const float scale = load_float(params.scales.row(place.batch, 0), params.scales.element);
    Strip values;
    raw.to_floats(values);
    target.store_codes<kRegular>(__builtin_expect(is_ordinary(scale), 1) ? encode_saturating(values, scale)
                                                                         : encode_by_dividing(values, scale));
  });
}

// A matrix with one scale takes three launches. In the first, CTA i leaves the largest magnitude of its rows
// at the start of row i of the codes.
template <Element kElement>
__global__ void __launch_bounds__(kStripThreads)
    find_partial_maxima(const __grid_constant__ QuantizeParams params) {
  const int columns = params.shape.columns;
  wait_for_previous_kernel();
  float amax = 0;
  for (int64_t row = blockIdx.x; row < params.shape.rows; row += gridDim.x) {
    for (int strip = threadIdx.x; strip <= (columns - 1) / kStrip; strip += kStripThreads) {
      const RawStrip<kElement> raw[] = {
          load_strip<kElement>(params.x, {blockIdx.y, row, strip * kStrip, true}, columns)};
      amax = max_or_nan(amax, largest_magnitude(raw));
    }
  }
  amax = max_over_cta(amax);
  if (threadIdx.x == 0) memcpy(params.codes.row(blockIdx.y, blockIdx.x), &amax, sizeof(amax));
}

__global__ void __launch_bounds__(kMostBlockThreads)
    scale_from_maxima(const __grid_constant__ QuantizeParams params) {
  wait_for_previous_kernel();
  float amax = 0;
  if (threadIdx.x < params.shape.rows) memcpy(&amax, params.codes.row(blockIdx.x, threadIdx.x), sizeof(amax));
  store_block_scale(params, Block(params.shape, blockIdx.x, 0, 0),
                    scale_for(max_over_cta(amax), params.eps, params.format));
}

// False unless each matrix is one large block.
bool launch_whole_matrices(const QuantizeParams& params, cudaStream_t stream) {
  const BlockShape& shape = params.shape;
  if (shape.block_rows < shape.rows || shape.groups() > 1 || shape.batches > kMaxGridRows ||
      shape.columns < kStrip || shape.rows < 32) {
    return false;
  }
  with_float_type(params.x.element, [&](auto element) {
    launch(find_partial_maxima<decltype(element)::value>,
           {dim3(least<int64_t>(shape.rows, kMostBlockThreads), shape.batches), kStripThreads}, stream,
           params);
  });
  launch(scale_from_maxima, {dim3(shape.batches), kMostBlockThreads}, stream, params);
  launch_quantize_with_scale(params, stream);
  return true;
}

// False if the blocks are too large or too irregular to be held.
bool launch_held_blocks(QuantizeParams params, cudaStream_t stream) {
  BlockShape& shape = params.shape;
  shape.block_columns = least(shape.block_columns, shape.columns);
  const int64_t strips = shape.block_rows * shape.block_columns / kStrip;
  const int64_t down = ceil_div(shape.rows, shape.block_rows);
  const int most_threads = kMostBlockThreads / (params.x.element == Element::kFloat32 ? 2 : 1);
  if (shape.block_columns % kStrip != 0 || strips > kMostHeldStrips * most_threads ||
      shape.groups() > kMaxGridRows || !is_regular(params)) {
    return false;
  }
  // A few blocks are bound by latency, and many by the loads in flight.
  const bool few = shape.batches * down * shape.groups() * strips <= kSmallGridThreads;
  int held = 1;
  while (held < kMostHeldStrips && strips > held * (few ? most_threads / 2 : 256)) held *= 2;
  with_float_type(params.x.element, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    launch(held == 1   ? quantize_held_blocks<kElement, 1>
           : held == 2 ? quantize_held_blocks<kElement, 2>
                       : quantize_held_blocks<kElement, kMostHeldStrips>,
           {dim3(down, shape.groups(), shape.batches), int(round_up(ceil_div(strips, held), 32))}, stream,
           params, Divisor(shape.block_columns / kStrip));
  });
  return true;
}

}  // namespace

void launch_quantize(const QuantizeParams& params, cudaStream_t stream) {
  const BlockShape& shape = params.shape;
  if (launch_few_rows(params, /*swiglu=*/false, stream)) return;
  if (shape.suits_strips()) {
    return with_float_type(params.x.element, [&](auto element) {
      constexpr Element kElement = decltype(element)::value;
      auto kernel = is_regular(params) ? quantize_strips<kElement, true> : quantize_strips<kElement, false>;
      if constexpr (kElement != Element::kFloat32) {
        if (suits_short_encoder(params)) kernel = quantize_short_strips<kElement>;
      }
      launch(kernel, strip_launch_shape(params), stream, params, strips_in_row(params));
    });
  }
  if (launch_held_blocks(params, stream) || launch_whole_matrices(params, stream)) return;
  int threads = 32, lanes = 1;
  while (threads < kMostBlockThreads && threads * 8 < shape.block_rows * shape.block_columns) threads *= 2;
  while (lanes < threads && lanes < shape.block_columns) lanes *= 2;
  const int64_t blocks = shape.batches * ceil_div(shape.rows, shape.block_rows) * shape.groups();
  launch(quantize_blocks, {dim3(blocks_for(blocks, 1)), threads}, stream, params, lanes);
}

void launch_quantize_with_scale(const QuantizeParams& given, cudaStream_t stream) {
  QuantizeParams params = given;
  // With the scale given, groups only shape the grid.
  params.shape.block_columns = kStrip, params.format = ScaleFormat::kFloat32;
  with_float_type(params.x.element, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    const LaunchShape grid = strip_launch_shape(params);
    launch(!is_regular(params) ? quantize_with_scale<kElement, false>
           : grid.is_small()   ? quantize_with_scale<kElement, true, true>
                               : quantize_with_scale<kElement, true>,
           grid, stream, params, strips_in_row(params));
  });
}

}  // namespace fp8blk
