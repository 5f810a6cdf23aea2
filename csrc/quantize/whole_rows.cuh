// Quantizing with one scale for a whole row, where the values are made on the way.
#pragma once

#include "quantize/strip_grid.cuh"

namespace fp8blk {

// How a CTA's threads share rows: each row has a power of two of them, which take its strips in turn.
struct RowTeams {
  int strips, shift;

  RowTeams() = default;
  RowTeams(int strips, int threads)
      : strips(strips), shift(std::bit_width(unsigned(least(strips, threads) - 1))) {}

  int64_t threads_for(int64_t rows) const { return rows << shift; }
  __device__ __forceinline__ int64_t row(int64_t cta) const {
    return (cta * blockDim.x + threadIdx.x) >> shift;
  }

  // The whole CTA must call.
  __device__ __forceinline__ float largest(float value) const {
    value = max_over_lanes(value, 1 << shift);
    if (shift <= 5) return value;
    __shared__ float of_warps[32];
    const int warp = threadIdx.x / 32, warps = 1 << (shift - 5);
    __syncthreads();  // an earlier row's have been read
    if (threadIdx.x % 32 == 0) of_warps[warp] = value;
    __syncthreads();
    return max_over_lanes(of_warps[(warp & -warps) + (threadIdx.x & (warps - 1))], warps);
  }
};

// Calls `load(column, values)` and `store(column, strip)` for this thread's strips of its team's row. A
// thread with several strips loads each twice. The whole CTA must call.
template <class Load, class Store>
__device__ __forceinline__ void quantize_whole_row(const RowTeams& teams, float eps, ScaleFormat format,
                                                   Load load, Store store) {
  const int lanes = 1 << teams.shift, first = threadIdx.x & (lanes - 1);
  const int turns = (teams.strips + lanes - 1) >> teams.shift;
  float amax = 0, scale = 0;
  // Up the row for its largest value, and down again. The turn at the top does both.
#pragma unroll 1
  for (int step = 1 - turns; step < turns; ++step) {
    const int strip = first + (turns - 1 - abs(step)) * lanes;
    Strip values;
    load(strip * kStrip, values);
#pragma unroll
    for (const float value : values) amax = max_or_nan(amax, fabsf(value));
    if (step == 0) scale = scale_for(teams.largest(amax), eps, format);
    if (step >= 0 && strip < teams.strips)
      store(strip * kStrip, QuantizedStrip{encode_strip</*kTinyScales=*/true>(values, scale), scale});
  }
}

// Stores a strip of a row that has one scale.
__device__ __forceinline__ void store_in_whole_row(const QuantizeParams& params, const StripPlace& place,
                                                   const QuantizedStrip& strip) {
  StripTarget(params, place).store_codes</*kRegular=*/false>(strip.codes);
  if (!place.in_matrix || place.column > 0) return;
  const uint32_t bits = __float_as_uint(strip.scale);
  *reinterpret_cast<uint32_t*>(params.scales.row(place.batch, place.row)) =
      params.scales.element == Element::kFloat32 ? bits : bits >> 23 & 0xFF;
}

inline RowTeams row_teams(const QuantizeParams& params) {
  return {int(ceil_div(params.shape.columns, kStrip)), kStripThreads};
}

inline LaunchShape whole_row_launch_shape(const QuantizeParams& params) {
  const unsigned across_batches = least<int64_t>(params.shape.batches, kMaxGridRows);
  return {dim3(blocks_for(row_teams(params).threads_for(params.shape.rows), kStripThreads), across_batches),
          kStripThreads};
}

}  // namespace fp8blk
