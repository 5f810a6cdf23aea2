// Plain quantization: a thread for each strip when groups are the usual ones, a CTA for each block otherwise.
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
    source.load().widen(values);
    store_strip<kRegular>(params, place, quantize_strip<kRegular>(params, values));
  });
}

__device__ __forceinline__ uint8_t encode(float value, float scale) {
  return fabsf(value) <= FLT_MAX ? encode_pair(__fdiv_rn(value, scale), 0) : kNanCode;
}

__device__ __forceinline__ float max_over_cta(float value) {
  __shared__ float of_warps[32];
  value = max_over_lanes(value, 32);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return max_over_lanes(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0, 32);
}

// `lanes` threads, a power of two, go along each row of a block.
__global__ void __launch_bounds__(1024)
    quantize_blocks(const __grid_constant__ QuantizeParams params, int lanes) {
  const BlockShape& shape = params.shape;
  const int64_t across = shape.groups(), down = ceil_div(shape.rows, shape.block_rows);
  wait_for_previous_kernel();
  for (int64_t block = blockIdx.x; block < shape.batches * down * across; block += gridDim.x) {
    const int64_t batch = block / across / down, block_row = block / across % down, group = block % across;
    const int64_t top = block_row * shape.block_rows, bottom = min(top + shape.block_rows, shape.rows);
    const int64_t left = group * shape.block_columns, right = min(left + shape.block_columns, shape.columns);
    const auto for_each_value = [&](auto f) {
      for (int64_t row = top + threadIdx.x / lanes; row < bottom; row += blockDim.x / lanes) {
        for (int64_t column = left + threadIdx.x % lanes; column < right; column += lanes) {
          f(row, column, load_float(params.x.at(batch, row, column), params.x.element));
        }
      }
    };

    float amax = 0;
    for_each_value([&](int64_t, int64_t, float value) { amax = max_or_nan(amax, fabsf(value)); });
    const float scale = scale_for(max_over_cta(amax), params.eps, params.format);
    for_each_value([&](int64_t row, int64_t column, float value) {
      params.codes.row(batch, row)[column] = encode(value, scale);
    });

    const View& scales = params.scales;
    if (scales.element == Element::kFloat32) {
      if (threadIdx.x == 0) store_scale(scales.at(batch, block_row, group), scales.element, scale);
      continue;
    }
    const int64_t end =
        group + 1 == across ? round_up(across, 4) : group + 1;  // the last also clears spare bytes
    for (int64_t row = top + threadIdx.x; row < bottom; row += blockDim.x) {
      for (int64_t g = group; g < end; ++g) {
        store_scale(scales.row(batch, row) + scales.scale_offset(g), scales.element,
                    g == group ? scale : 0.0f);
      }
    }
  }
}

__global__ void quantize_with_scale(const __grid_constant__ QuantizeParams params) {
  const BlockShape& shape = params.shape;
  wait_for_previous_kernel();
  const float scale = load_float(params.scales.data, params.scales.element);
  for_each_element(shape.batches, shape.rows, shape.columns, [&](int64_t batch, int64_t row, int64_t column) {
    params.codes.row(batch, row)[column] =
        encode(load_float(params.x.at(batch, row, column), params.x.element), scale);
  });
}

}  // namespace

void launch_quantize(const QuantizeParams& params, cudaStream_t stream) {
  const BlockShape& shape = params.shape;
  if (shape.suits_strips()) {
    return with_float_type(params.x.element, [&](auto element) {
      constexpr Element kElement = decltype(element)::value;
      launch(is_regular(params) ? quantize_strips<kElement, true> : quantize_strips<kElement, false>,
             strip_launch_shape(params), stream, params, strips_in_row(params));
    });
  }
  int threads = 32, lanes = 1;
  while (threads < 1024 && threads * 8 < shape.block_rows * shape.block_columns) threads *= 2;
  while (lanes < threads && lanes < shape.block_columns) lanes *= 2;
  const int64_t blocks = shape.batches * ceil_div(shape.rows, shape.block_rows) * shape.groups();
  launch(quantize_blocks, {dim3(blocks_for(blocks, 1)), threads}, stream, params, lanes);
}

void launch_quantize_with_scale(const QuantizeParams& params, cudaStream_t stream) {
  const BlockShape& shape = params.shape;
  launch(quantize_with_scale, shape_for_elements(shape.batches * shape.rows * shape.columns), stream, params);
}

}  // namespace fp8blk
