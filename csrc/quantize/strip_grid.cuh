// How the strip kernels lay threads over a matrix, and store what they made.
#pragma once

#include "common/launch.cuh"
#include "quantize/encode.cuh"
#include "quantize/quantize.h"

namespace fp8blk {

constexpr int kStripThreads = 256;

// Threads for a row: whole groups, and whole int32s of packed scales, so that spare bytes get written.
inline int strips_in_row(const QuantizeParams& params) {
  const int64_t groups = round_up(params.shape.groups(), params.format == ScaleFormat::kUe8m0 ? 4 : 1);
  return groups * params.shape.block_columns / kStrip;
}

struct StripPlace {
  int64_t batch, row;
  int column;
  bool in_matrix;  // false in the lanes that only fill the last warp
};

// Quantizes a thread's strip, which holds zeros past the row's end, and stores it. The whole warp must call.
__device__ __forceinline__ QuantizedStrip quantize_strip(const QuantizeParams& params, Strip& values) {
  return quantize_strip(values, int(params.shape.block_columns) / kStrip, params.eps, params.format);
}

__device__ __forceinline__ void store_strip(const QuantizeParams& params, const StripPlace& place,
                                            const QuantizedStrip& strip) {
  if (!place.in_matrix) return;
  const int count = int(params.shape.columns) - place.column, group_size = params.shape.block_columns;
  char* codes = params.codes.row(place.batch, place.row) + place.column;
  if (count >= kStrip && reinterpret_cast<uintptr_t>(codes) % 16 == 0) {
    *reinterpret_cast<uint4*>(codes) = strip.codes;
  } else {
    uint4 rest = strip.codes;
#pragma unroll 1
    for (int i = 0; i < min(count, kStrip); ++i) {
      codes[i] = rest.x;
      rest = {__funnelshift_r(rest.x, rest.y, 8), __funnelshift_r(rest.y, rest.z, 8),
              __funnelshift_r(rest.z, rest.w, 8), rest.w >> 8};
    }
  }
  if ((place.column & (group_size - 1)) == 0) {
    const unsigned group = place.column >> (31 - __clz(group_size));
    store_scale(params.scales.row(place.batch, place.row) + params.scales.scale_offset(group),
                params.scales.element, count > 0 ? strip.scale : 0.0f);
  }
}

// Calls `f(place)` for this thread's strips in a batch's first `rows` rows, always with whole warps.
template <class F>
__device__ __forceinline__ void for_each_strip(int64_t batch, int64_t rows, int strips, F f) {
  const int64_t total = rows * strips, step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; index - threadIdx.x % 32 < total;
       index += step) {
    const int64_t row = uint64_t(index) / unsigned(strips);
    f(StripPlace{batch, row, int(index - row * strips) * kStrip, index < total});
  }
}

template <Element kElement>
__device__ __forceinline__ RawStrip<kElement> load_strip(const View& x, const StripPlace& place, int columns,
                                                         int first_column = 0) {
  RawStrip<kElement> raw;
  raw.load(x.at(place.batch, place.row, int64_t{first_column} + place.column), x.column_stride,
           place.in_matrix ? columns - place.column : 0);
  return raw;
}

inline LaunchShape strip_launch_shape(const QuantizeParams& params) {
  const unsigned across_batches = least<int64_t>(params.shape.batches, 65535);
  return {dim3(blocks_for(params.shape.rows * strips_in_row(params), kStripThreads), across_batches),
          kStripThreads};
}

}  // namespace fp8blk
