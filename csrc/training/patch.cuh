// A patch is the 8 x 8 values of a tile that one thread holds. Sixteen neighbouring threads share their rows.
#pragma once

#include "quantize/encode_short.cuh"
#include "training/training.h"

namespace fp8blk::training {

constexpr int kPatch = 8, kPatches = kTile / kPatch, kThreads = kPatches * kPatches;

__device__ __forceinline__ int patch_row() { return threadIdx.x / kPatches * kPatch; }
__device__ __forceinline__ int patch_column() { return threadIdx.x % kPatches * kPatch; }

// Values, or codes, as they lie in memory.
template <Element kElement>
struct Patch {
  static constexpr int kBytes = bytes_of(kElement), kWords = kPatch * kBytes / 4;
  using Bits = std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;
  uint32_t words[kPatch][kWords] = {};

  __device__ __forceinline__ void load_aligned_row(int i, const char* address) {
    if constexpr (kBytes == 1) {
      const uint2 v = *reinterpret_cast<const uint2*>(address);
      words[i][0] = v.x, words[i][1] = v.y;
    } else {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        const uint4 v = reinterpret_cast<const uint4*>(address)[w / 4];
        words[i][w] = v.x, words[i][w + 1] = v.y, words[i][w + 2] = v.z, words[i][w + 3] = v.w;
      }
    }
  }

  // Row i starts at address_of(i). What lies past the counts, which may be negative, stays zero.
  template <class AddressOf>
  __device__ __forceinline__ void load(const View& source, AddressOf address_of, int rows, int columns) {
    if (columns >= kPatch && source.has_aligned_rows(kBytes)) {
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        if (i < rows) load_aligned_row(i, address_of(i));
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      if (i >= rows) break;
      const char* address = address_of(i);
#pragma unroll
      for (int j = 0; j < kPatch; ++j, address += source.column_stride) {
        if (j < columns)
          words[i][j * kBytes / 4] |= uint32_t{*reinterpret_cast<const Bits*>(address)} << shift(j);
      }
    }
  }

  __device__ __forceinline__ float at(int i, int j) const {
    const uint32_t word = words[i][j * kBytes / 4];
    return kElement == Element::kBFloat16 && j % 2 ? __uint_as_float(word & 0xFFFF0000)
                                                   : bits_to_float(word >> shift(j), kElement);
  }

  // The largest magnitude in each row and in each column, or NaN.
  __device__ __forceinline__ void find_largest(float (&of_rows)[kPatch], float (&of_columns)[kPatch]) const {
    const auto larger = [](uint32_t a, uint32_t b) {
      if constexpr (kBytes == 2) return larger_magnitudes<kElement>(a, b);
      return __float_as_uint(max_or_nan(fabsf(__uint_as_float(a)), fabsf(__uint_as_float(b))));
    };
    uint32_t columns[kWords];
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      uint32_t row = words[i][0];
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        if (w > 0) row = larger(row, words[i][w]);
        columns[w] = i == 0 ? words[i][w] : larger(columns[w], words[i][w]);
      }
      of_rows[i] = fabsf(bits_to_float(kBytes == 2 ? larger(row, row >> 16) : row, kElement));
    }
#pragma unroll
    for (int j = 0; j < kPatch; ++j)
      of_columns[j] = fabsf(bits_to_float(columns[j * kBytes / 4] >> shift(j), kElement));
  }

 private:
  static __device__ __forceinline__ int shift(int j) { return j * kBytes % 4 * 8; }
};

using CodePatch = Patch<Element::kE4M3>;

// Divides by a scale from scale_for(), under the default eps, so that the codes are the reference's.
template <Element kElement>
class __align__(8) Divider {
 public:
  Divider() = default;
  __device__ __forceinline__ explicit Divider(float scale) {
    if constexpr (kIsShort) {
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal_) : "f"(scale));
      reciprocal_ = __uint_as_float(__float_as_uint(reciprocal_) - 2);
      correction_ = __fmul_rn(__fmaf_rn(-scale, reciprocal_, 1), reciprocal_);
    } else {
      reciprocal_ = reciprocal_of(scale), correction_ = scale;
    }
  }

  __device__ __forceinline__ float operator()(float value) const {
    if constexpr (kIsShort) return __fmaf_rn(value, reciprocal_, __fmul_rn(value, correction_));
    const float estimate = __fmul_rn(value, reciprocal_);
    return __fmaf_rn(-__fmaf_rn(estimate, correction_, -value), reciprocal_, estimate);
  }

 private:
  // The steps are ShortEncoder's, or else encode_strip()'s. Those have one scale for a whole strip.
  static constexpr bool kIsShort = bytes_of(kElement) == 2;
  float reciprocal_, correction_;
};

__device__ __forceinline__ float scale_of(float amax, ScaleFormat format) {
  return scale_for</*kTinyScales=*/false>(amax, kDefaultEps, format);
}

// Makes row i of `codes`. Column j is divided by divider_of(j).
template <Element kElement, class DividerOf>
__device__ __forceinline__ void encode_row(CodePatch& codes, const Patch<kElement>& values, int i,
                                           DividerOf divider_of) {
  Strip quotients = {};
#pragma unroll
  for (int j = 0; j < kPatch; ++j) quotients[j] = divider_of(j)(values.at(i, j));
  const uint4 words = round_to_codes(quotients);
  codes.words[i][0] = words.x, codes.words[i][1] = words.y;
}

// Where a tile's codes go, and how many of their rows and columns are inside the matrix.
struct CodeTile {
  char* first;
  int64_t row_stride;
  int rows, columns;

  // Row i of `codes` goes to row `row + i * step`.
  __device__ __forceinline__ void store(const CodePatch& codes, int row, int step) const {
    char* address = first + row * row_stride + patch_column();
    const int count = min(kPatch, columns - patch_column());
    if (count == kPatch && (reinterpret_cast<uintptr_t>(first) | row_stride) % kPatch == 0) {
#pragma unroll
      for (int i = 0; i < kPatch; ++i, address += step * row_stride) {
        if (i * step < rows - row)
          *reinterpret_cast<uint2*>(address) = {codes.words[i][0], codes.words[i][1]};
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPatch; ++i, address += step * row_stride) {
      const uint64_t bytes = uint64_t{codes.words[i][1]} << 32 | codes.words[i][0];
#pragma unroll 1
      for (int j = 0; j < count && i * step < rows - row; ++j) address[j] = bytes >> 8 * j;
    }
  }

  __device__ __forceinline__ void store(const CodePatch& codes) const { store(codes, patch_row(), 1); }

  // The whole CTA must call, and must meet before it calls again.
  __device__ __forceinline__ void store_transposed(const CodePatch& codes) const {
    // A row's pieces are permuted by its patch's number, which spreads the writes over the banks.
    __shared__ uint2 staged[kTile][kPatches];
    const unsigned across = threadIdx.x % kPatches, down = threadIdx.x / kPatches;
#pragma unroll
    for (int j = 0; j < kPatch; ++j) {
      const auto gather = [&](int i) {
        const auto pair = [&](int i) {
          return __byte_perm(codes.words[i][j / 4], codes.words[i + 1][j / 4], j % 4 < 2 ? 0x5140 : 0x7362);
        };
        return __byte_perm(pair(i), pair(i + 2), j % 2 == 0 ? 0x5410 : 0x7632);
      };
      staged[patch_column() + j][down ^ across] = {gather(0), gather(4)};
    }
    __syncthreads();
    CodePatch pieces;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const unsigned row = i * kPatches + down;
      const uint2 piece = staged[row][across ^ row / kPatch];
      pieces.words[i][0] = piece.x, pieces.words[i][1] = piece.y;
    }
    store(pieces, down, kPatches);
  }
};

}  // namespace fp8blk::training
