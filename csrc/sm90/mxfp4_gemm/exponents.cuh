// A weight's exponents in global memory. They are loaded in words, each with the four of one row's K block.
#pragma once

#include "sm90/mxfp4_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp4 {

// Calls `f` with an unsigned integer as wide as a piece.
template <class F>
__device__ __forceinline__ void with_piece_type(const Exponents& exponents, F f) {
  if (__builtin_expect(exponents.piece_bytes == 4, 1)) {
    f(uint32_t{});
  } else if (exponents.piece_bytes == 2) {
    f(uint16_t{});
  } else {
    f(uint8_t{});
  }
}

// Past the end of the weights or of a row, the last exponents are repeated. They then scale zeros.
__device__ __forceinline__ const char* exponent_row(const Exponents& exponents, int row, int batch = 0) {
  return exponents.view.row(batch, 0) +
         uint64_t{uint32_t(min(row, exponents.rows - 1))} * uint32_t(exponents.view.row_stride);
}

// A word whose loads may be under way.
struct ExponentWord {
  uint32_t low, high;

  __device__ __forceinline__ uint32_t joined() const { return low + (high << 16); }
};

// One K block of the exponents.
template <class Piece>
class ExponentColumn {
 public:
  static constexpr int kBytes = sizeof(Piece), kPieces = 4 / kBytes;

  __device__ __forceinline__ ExponentColumn(const Exponents& exponents, int block) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint32_t group = min(4 * block + i * kBytes, exponents.groups - kBytes);
      if constexpr (kBytes > 1) offsets_[i] = group;
      if constexpr (kBytes == 1) offsets_[i] = exponents.view.scale_offset(group);
    }
  }

  // Before a kernel's wait, L1 may still hold what was at the address earlier.
  template <bool kPastL1 = false>
  __device__ __forceinline__ ExponentWord load(const char* row) const {
    const auto piece = [&](int i) { return load_piece<kPastL1>(row + offsets_[i]); };
    if constexpr (kBytes == 4) return {piece(0), 0};
    if constexpr (kBytes == 2) return {piece(0), piece(1)};
    if constexpr (kBytes == 1) return {piece(0) + (piece(1) << 8), piece(2) + (piece(3) << 8)};
  }

 private:
  template <bool kPastL1>
  static __device__ __forceinline__ uint32_t load_piece(const char* from) {
    if constexpr (kPastL1) return __ldcg(reinterpret_cast<const Piece*>(from));
    uint32_t bits;  // these also bring the next K blocks' exponents into L2
    if constexpr (kBytes == 4) asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(bits) : "l"(from));
    if constexpr (kBytes == 2) asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(bits) : "l"(from));
    if constexpr (kBytes == 1) asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(bits) : "l"(from));
    return bits;
  }

  std::conditional_t<kBytes == 1, int64_t, uint32_t> offsets_[kPieces];
};

// The least and the largest exponent of some words.
class ExponentRange {
 public:
  // Of two halves, the larger has the larger top byte.
  __device__ __forceinline__ void add(uint32_t word) {
    least_ = __vimin3_u16x2(least_, word, word << 8), largest_ = __vimax3_u16x2(largest_, word, word << 8);
  }

  // Joins the ranges of the lanes that differ only in the bits from `low` up to, but without, `high`.
  __device__ __forceinline__ void join_lanes(int low, int high) {
    // The least is inverted, so that one maximum serves both.
    uint32_t both = __vmaxu2(permute(largest_, ~least_, 0x5410), permute(largest_, ~least_, 0x7632));
#pragma unroll
    for (int distance = low; distance < high; distance *= 2)
      both = __vmaxu2(both, __shfl_xor_sync(~0u, both, distance));
    largest_ = both >> 8 & 0xFF, least_ = ~both >> 24;
  }

  // These are for after joining.
  __device__ __forceinline__ uint32_t top() const { return largest_; }
  __device__ __forceinline__ uint32_t bottom() const { return least_; }
  __device__ __forceinline__ bool lies_under(uint32_t top) const { return top - least_ <= kMostDrop; }

 private:
  uint32_t least_ = ~0u, largest_ = 0;
};

}  // namespace fp8blk::sm90::mxfp4
