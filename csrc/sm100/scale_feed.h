// How one operand's scales reach a kernel, which knows a single granularity and element type: where they
// lie if they suit it, and otherwise through a copy. Plain C++, so that host tests can make the copies.
#pragma once

#include "sm100/gemm.h"

namespace fp8blk::sm100 {

// The rows of `a`, or of `w`, that one group multiplies.
struct Span {
  int batch, row, rows;
  int predecessors;  // groups that have rows of the same matrix before these
};

// An operand, and the blocks that share a scale.
struct ScaledMatrices {
  int batches, rows, k;
  int block_rows, block_k;
  int spans;  // into which groups may cut one matrix
};

class ScaleFeed {
 public:
  // The tensor cores read exponents in atoms of 128 rows x 4 groups.
  static constexpr int kAtomRows = 128, kAtomBytes = 512;

  ScaleFeed(const View& scales, const ScaledMatrices& of, int rows_per_scale, const VariantSpec& spec,
            const Allocate& allocate)
      : source_(scales),
        target_(scales),
        block_rows_(of.block_rows),
        block_k_(of.block_k),
        rows_per_scale_(rows_per_scale),
        k_per_scale_(spec.k_per_scale),
        groups_(ceil_div(of.k, spec.k_per_scale)),
        swizzled_(spec.exponents) {
    const int k_tiles = ceil_div(of.k, kBlockK);
    if (swizzled_) {
      // Each span begins an atom, and so wastes less than one row of them.
      const int64_t atom_rows = of.rows / kAtomRows + of.spans, row_bytes = int64_t{k_tiles} * kAtomBytes;
      copy_columns_ = k_tiles;
      target_ = {allocate(of.batches * atom_rows * row_bytes), atom_rows * row_bytes, row_bytes, kAtomBytes};
      return;
    }
    // A stride of 0 repeats a scale along a whole dimension.
    const bool one_row = of.block_rows >= of.rows, one_column = of.block_k >= of.k;
    // A scale that the kernel does not load is whatever shared memory held, and NaN times 0 is NaN. So even
    // the groups of a tile that lie past K must have one.
    const int columns = k_tiles * (kBlockK / k_per_scale_);
    const bool suits = scales.element == Element::kFloat32 && (one_row || block_rows_ == rows_per_scale_) &&
                       (one_column || (block_k_ == k_per_scale_ && columns == groups_));
    if (!suits) {
      copy_columns_ = one_column ? 1 : columns;
      const int64_t column_bytes = int64_t{4} * (one_row ? 1 : ceil_div(of.rows, rows_per_scale_));
      const int64_t matrix_bytes = copy_columns_ * column_bytes;
      target_ = {allocate(of.batches * matrix_bytes), matrix_bytes, 4, column_bytes};
    }
    if (one_row) target_.row_stride = 0;
    if (one_column) target_.column_stride = 0;
  }

  // What the kernel reads. Its strides step from one of the kernel's scales to the next, or from atom to
  // atom.
  FP8BLK_HOST_DEVICE const View& target() const { return target_; }

  FP8BLK_HOST_DEVICE char* start_of(const Span& span) const {
    return target_.row(span.batch, swizzled_ ? span.row / kAtomRows + span.predecessors : span.row);
  }

  // How many words the copy has for that many rows of codes: 0 if there is no copy.
  FP8BLK_HOST_DEVICE int64_t words_to_copy(int rows) const {
    return int64_t{copy_rows(rows)} * copy_columns_;
  }

  // `load(address, element)` gives a scale's value.
  template <class Load>
  FP8BLK_HOST_DEVICE void copy_word(const Span& span, int64_t word, Load load) const {
    const int rows = copy_rows(span.rows), column = word / rows, row = word % rows;
    const char* from = source_.row(span.batch, (span.row + row * rows_per_scale_) / block_rows_);
    const auto bits_of = [&](int group) -> uint32_t {
      if (group >= groups_) return 0;
      const char* address = from + source_.scale_offset(group * k_per_scale_ / block_k_);
      return std::bit_cast<uint32_t>(load(address, source_.element));
    };
    char* to = start_of(span) + column * target_.column_stride;
    uint32_t bits = 0;
    if (swizzled_) {
      to += row / kAtomRows * target_.row_stride + row % 32 * 16 + row % kAtomRows / 32 * 4;
      for (int byte = 0; byte < 4; ++byte) bits |= (bits_of(4 * column + byte) >> 23 & 0xFF) << 8 * byte;
    } else {
      to += row * target_.row_stride;
      bits = bits_of(column);
    }
    *reinterpret_cast<uint32_t*>(to) = bits;
  }

 private:
  FP8BLK_HOST_DEVICE int copy_rows(int rows) const {
    return target_.row_stride == 0 ? least(rows, 1) : ceil_div(rows, rows_per_scale_);
  }

  View source_, target_;
  int block_rows_, block_k_;          // that share one of the source's scales
  int rows_per_scale_, k_per_scale_;  // that share one of the kernel's
  int groups_;                        // the kernel's, in K
  int copy_columns_ = 0;
  bool swizzled_;
};

}  // namespace fp8blk::sm100
