// Residual add, RMSNorm and usually quantization, a CTA for each row. A thread keeps its first strip in
// registers; on rows too long for that, it reads its other strips back from the sum that it wrote.
#include "common/global_memory.cuh"
#include "common/spread.cuh"
#include "common/warp_sum.cuh"
#include "quantize/strip_grid.cuh"

namespace fp8blk {
namespace {

constexpr int kMaxThreads = 512;

__device__ __forceinline__ float sum_over_cta(float value) {
  __shared__ float of_warps[32];
  value = sum_over_lanes(value);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_over_lanes(threadIdx.x % 32 < blockDim.x / 32 ? of_warps[threadIdx.x % 32] : 0);
}

__device__ __forceinline__ float add_squares(float squares, const Strip& values) {
#pragma unroll
  for (const float value : values) squares = __fmaf_rn(value, value, squares);
  return squares;
}

// The whole CTA calls, each thread with its share of the row's squares.
__device__ __forceinline__ float inverse_rms(const RmsNormParams& norm, float squares) {
  return rsqrtf(sum_over_cta(squares) / int(norm.quantize.shape.columns) + norm.norm_eps);
}

template <Element kElement>
__device__ __forceinline__ void normalize(Strip& values, const RawStrip<kElement>& weight, float factor) {
  Strip weights;
  weight.to_floats(weights);
#pragma unroll
  for (int i = 0; i < kStrip; ++i) values[i] = values[i] * factor * weights[i];
}

// Only codes are sure to go to a GEMM, which gains from the earliest start.
__device__ __forceinline__ void begin_norm(const RmsNormParams& norm) {
  if (norm.normed.data == nullptr) let_next_kernel_start();
  wait_for_previous_kernel();
  let_next_kernel_start();
}

template <Element kElement, Element kWeightElement>
__global__ void __launch_bounds__(kMaxThreads, kElement == Element::kFloat32 ? 1 : 2)
    rms_norm_quantize(const __grid_constant__ RmsNormParams norm, int strips) {
  const QuantizeParams& params = norm.quantize;
  const int columns = params.shape.columns;
  const unsigned rows = params.shape.rows;
  const auto place_of = [&](int strip) {
    return StripPlace{blockIdx.x / rows, blockIdx.x % rows, strip * kStrip, strip < strips};
  };
  const auto load_weight = [&](int strip) {
    return load_strip<kWeightElement>(norm.weight, {0, 0, strip * kStrip, true}, columns);
  };
  begin_norm(norm);

  auto weight = load_weight(threadIdx.x);
  RawStrip<kElement> kept;
  float squares = 0;
  // Downwards, so that the loop ends on the strip to keep.
  for (int strip = (strips - 1) / blockDim.x * blockDim.x + threadIdx.x; strip >= 0; strip -= blockDim.x) {
    const StripPlace place = place_of(strip);
    Strip values;
    kept = load_strip<kElement>(params.x, place, columns);
    if (norm.residual.data != nullptr) {
      Strip residual;
      load_strip<kElement>(norm.residual, place, columns).to_floats(residual);
      kept.to_floats(values);
#pragma unroll
      for (int i = 0; i < kStrip; ++i) values[i] += residual[i];
      kept.round(values);
    }
    if (place.column < columns)
      kept.store(norm.sum.at(place.batch, place.row, place.column), columns - place.column);
    kept.to_floats(values);
    squares = add_squares(squares, values);
  }

  const float factor = inverse_rms(norm, squares);
  for (int first = 0; first < strips; first += blockDim.x) {
    const StripPlace place = place_of(first + threadIdx.x);
    if (first > 0)
      kept = load_strip<kElement>(norm.sum, place, columns), weight = load_weight(first + threadIdx.x);
    Strip values;
    kept.to_floats(values);
    normalize(values, weight, factor);
    if (norm.normed.data == nullptr) {
      store_strip(params, place, quantize_strip(params, values));
    } else if (place.column < columns) {
      kept.round(values);
      kept.store(norm.normed.at(place.batch, place.row, place.column), columns - place.column);
    }
  }
}

// Rounds as adding in fp32 and then rounding does.
template <Element kElement>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  if constexpr (kElement == Element::kBFloat16) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// The usual case: one aligned matrix, one 16-bit type, and a thread for each strip of a row.
bool is_usual(const RmsNormParams& norm, int strips) {
  const QuantizeParams& params = norm.quantize;
  const bool has_whole_strips = norm.normed.data == nullptr
                                    ? is_regular(params)
                                    : params.shape.columns % kStrip == 0 && params.x.has_aligned_rows(2);
  return has_whole_strips && params.shape.batches == 1 && params.shape.block_columns == kBlockK &&
         strips <= kMaxThreads && bytes_of(params.x.element) == 2 &&
         norm.weight.element == params.x.element && norm.weight.has_aligned_rows(2) &&
         norm.sum.has_aligned_rows(2) && (norm.residual.data == nullptr || norm.residual.has_aligned_rows(2));
}

// Gives the bits of the kernel above, in a fraction of its instructions.
template <Element kElement, bool kFewRows>
__global__ void __launch_bounds__(kMaxThreads, 3)
    usual_rms_norm_quantize(const __grid_constant__ RmsNormParams norm, int strips) {
  if constexpr (kFewRows) spread_over_sms(strips);
  const QuantizeParams& params = norm.quantize;
  const int columns = params.shape.columns, column = threadIdx.x * kStrip;
  const auto strip_of = [&](const View& view) { return view.row(0, blockIdx.x) + 2 * column; };
  const StripTarget target(params, {0, blockIdx.x, column, threadIdx.x < strips});
  const char* own_weights = norm.weight.data + 2 * column;
  if (blockIdx.x == 0 && column < columns) prefetch_to_l2(own_weights);
  // A layer's weights have passed through L2 since the residual was written.
  if (kFewRows && column < columns && norm.residual.data != nullptr) prefetch_to_l2(strip_of(norm.residual));
  begin_norm(norm);

  RawStrip<kElement> sum, weight;
  sum.clear(), weight.clear();
  if (column < columns) {
    sum.load_aligned(strip_of(params.x)), weight.load_aligned(own_weights);
    if (norm.residual.data != nullptr) {
      RawStrip<kElement> residual;
      residual.load_aligned(strip_of(norm.residual));
#pragma unroll
      for (int i = 0; i < kStrip / 2; ++i)
        sum.words[i] = add_pairs<kElement>(sum.words[i], residual.words[i]);
    }
    sum.store_aligned(strip_of(norm.sum));
  }
  Strip values;
  sum.to_floats(values);
  normalize(values, weight, inverse_rms(norm, add_squares(0, values)));
  if (norm.normed.data == nullptr) {
    target.store(params,
                 quantize_strip</*kTinyScales=*/false>(values, kBlockK / kStrip, params.eps, params.format));
  } else if (column < columns) {
    sum.round(values), sum.store_aligned(strip_of(norm.normed));
  }
}

}  // namespace

void launch_rms_norm_quantize(const RmsNormParams& params, cudaStream_t stream) {
  const BlockShape& shape = params.quantize.shape;
  const int strips = strips_in_row(params.quantize);
  const int threads = round_up(ceil_div(strips, ceil_div(strips, kMaxThreads)), 32);
  if (is_usual(params, strips)) {
    const auto kernel = [&]<bool kFewRows>(std::bool_constant<kFewRows>) {
      return params.weight.element == Element::kBFloat16
                 ? usual_rms_norm_quantize<Element::kBFloat16, kFewRows>
                 : usual_rms_norm_quantize<Element::kFloat16, kFewRows>;
    };
    return launch(shape.rows <= kMostSpreadCtas ? kernel(std::true_type{}) : kernel(std::false_type{}),
                  {dim3(shape.rows), threads}, stream, params, strips);
  }
  with_float_type(params.quantize.x.element, [&](auto element) {
    with_float_type(params.weight.element, [&](auto weight_element) {
      launch(rms_norm_quantize<decltype(element)::value, decltype(weight_element)::value>,
             {dim3(shape.batches * shape.rows), threads}, stream, params, strips);
    });
  });
}

}  // namespace fp8blk
