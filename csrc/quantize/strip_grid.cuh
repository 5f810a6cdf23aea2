// How the strip kernels lay threads over a matrix, and store what they made.
#pragma once

#include "common/launch.cuh"
#include "gemm/params.h"
#include "quantize/encode.cuh"
#include "quantize/quantize.h"

namespace fp8blk {

constexpr int kStripThreads = 256;
constexpr int kMaxGridRows = 65535;

// Threads for a row: whole groups, and whole int32s of packed scales, so that spare bytes get written.
inline int strips_in_row(const QuantizeParams& params) {
  const int64_t groups = round_up(params.shape.groups(), params.format == ScaleFormat::kUe8m0 ? 4 : 1);
  return groups * params.shape.block_columns / kStrip;
}

// The usual case, for which kernels are compiled with kRegular: every strip is whole and aligned, one thread
// for each fits the grid, and scales are never tiny. Without the other cases' code they need few enough
// registers to fill an SM.
inline bool is_regular(const QuantizeParams& params) {
  const BlockShape& shape = params.shape;
  return shape.columns % kStrip == 0 && params.x.has_aligned_rows(bytes_of(params.x.element)) &&
         params.codes.has_aligned_rows(1) && shape.batches <= kMaxGridRows &&
         shape.rows * strips_in_row(params) < INT32_MAX && params.eps >= 0x1p-50f;
}

inline bool suits_short_encoder(const QuantizeParams& params) {
  return is_regular(params) && bytes_of(params.x.element) == 2 && params.shape.block_columns == kBlockK &&
         params.eps == kDefaultEps;
}

__device__ __forceinline__ void begin_quantizing(const QuantizeParams& params) {
  if (params.before_gemm) let_next_kernel_start();
  wait_for_previous_kernel();
  let_next_kernel_start();
}

struct StripPlace {
  int64_t batch, row;
  int column;
  bool in_matrix;  // false in the lanes that only fill the last warp
};

// Quantizes a thread's strip, which holds zeros past the row's end, and stores it. The whole warp must call.
template <bool kRegular = false>
__device__ __forceinline__ QuantizedStrip quantize_strip(const QuantizeParams& params, Strip& values) {
  return quantize_strip<!kRegular>(values, int(params.shape.block_columns) / kStrip, params.eps,
                                   params.format);
}

// Where a strip's codes and scale go, found apart from the store so that it can be worked out before the
// wait.
class StripTarget {
 public:
  __device__ __forceinline__ StripTarget(const QuantizeParams& params, const StripPlace& place)
      : codes_(params.codes.row(place.batch, place.row) + place.column),
        count_(place.in_matrix ? int(params.shape.columns) - place.column : 0) {
    const int group_size = params.shape.block_columns;
    const unsigned group = place.column >> (31 - __clz(group_size));
    scale_ = params.scales.row(place.batch, place.row) + params.scales.scale_offset(group);
    has_scale_ = place.in_matrix && (place.column & (group_size - 1)) == 0;
    asm volatile("" : "+l"(codes_), "+l"(scale_));
    __builtin_assume(__isGlobal(codes_) && __isGlobal(scale_));
  }

  __device__ __forceinline__ StripTarget below(const QuantizeParams& params, unsigned rows) const {
    StripTarget target = *this;
    target.codes_ += rows * params.codes.row_stride, target.scale_ += rows * params.scales.row_stride;
    return target;
  }

  template <bool kRegular = true>
  __device__ __forceinline__ void store_codes(uint4 codes) const {
    if (count_ >= kStrip && (kRegular || reinterpret_cast<uintptr_t>(codes_) % 16 == 0)) {
      *reinterpret_cast<uint4*>(codes_) = codes;
    } else if constexpr (!kRegular) {
      uint4 rest = codes;
#pragma unroll 1
      for (int i = 0; i < min(count_, kStrip); ++i) {
        codes_[i] = rest.x;
        rest = {__funnelshift_r(rest.x, rest.y, 8), __funnelshift_r(rest.y, rest.z, 8),
                __funnelshift_r(rest.z, rest.w, 8), rest.w >> 8};
      }
    }
  }

  template <bool kRegular = true>
  __device__ __forceinline__ void store(const QuantizeParams& params, const QuantizedStrip& strip) const {
    store_codes<kRegular>(strip.codes);
    if (has_scale_) store_scale(scale_, params.scales.element, count_ > 0 ? strip.scale : 0.0f);
  }

 private:
  char *codes_, *scale_;
  int count_;
  bool has_scale_;
};

template <bool kRegular = false>
__device__ __forceinline__ void store_strip(const QuantizeParams& params, const StripPlace& place,
                                            const QuantizedStrip& strip) {
  StripTarget(params, place).store<kRegular>(params, strip);
}

// Calls `f(place)` for this thread's strips, always with whole warps. `rows_of(batch)` counts a batch's rows.
template <bool kRegular, class Rows, class F>
__device__ __forceinline__ void for_each_strip(int64_t batches, int strips, Rows rows_of, F f) {
  if constexpr (kRegular) {
    const unsigned index = blockIdx.x * kStripThreads + threadIdx.x, row = index / strips;
    f(StripPlace{blockIdx.y, row, int(index - row * strips) * kStrip, row < unsigned(rows_of(blockIdx.y))});
  } else {
    for (int64_t batch = blockIdx.y; batch < batches; batch += gridDim.y) {
      const int64_t total = rows_of(batch) * strips, step = int64_t{gridDim.x} * kStripThreads;
      for (int64_t index = int64_t{blockIdx.x} * kStripThreads + threadIdx.x;
           index - threadIdx.x % 32 < total; index += step) {
        const int64_t row = uint64_t(index) / unsigned(strips);
        f(StripPlace{batch, row, int(index - row * strips) * kStrip, index < total});
      }
    }
  }
}

// A strip's place in memory, found apart from the load so that it can be worked out before the wait.
template <Element kElement, bool kRegular = false>
class StripSource {
 public:
  __device__ __forceinline__ StripSource(const View& x, const StripPlace& place, int columns,
                                         int first_column = 0)
      : stride_(kRegular ? bytes_of(kElement) : x.column_stride),
        address_(x.row(place.batch, place.row) + (first_column + place.column) * stride_),
        count_(place.in_matrix ? columns - place.column : 0) {}

  __device__ __forceinline__ RawStrip<kElement> load() const {
    RawStrip<kElement> raw;
    if constexpr (kRegular) {
      raw.clear();
      if (count_ > 0) raw.load_aligned(address_);
    } else {
      raw.load(address_, stride_, count_);
    }
    return raw;
  }

 private:
  int64_t stride_;
  const char* address_;
  int count_;
};

template <Element kElement>
__device__ __forceinline__ RawStrip<kElement> load_strip(const View& x, const StripPlace& place,
                                                         int columns) {
  return StripSource<kElement>(x, place, columns).load();
}

inline LaunchShape strip_launch_shape(const QuantizeParams& params) {
  const unsigned across_batches = least<int64_t>(params.shape.batches, kMaxGridRows);
  return {dim3(blocks_for(params.shape.rows * strips_in_row(params), kStripThreads), across_batches),
          kStripThreads};
}

}  // namespace fp8blk
