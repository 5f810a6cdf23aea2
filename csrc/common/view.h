// What a kernel knows of a tensor: a pointer, an element type and strides.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"

namespace fp8blk {

enum class Element : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kE4M3,             // float8_e4m3fn
  kExponent,         // one UE8M0 byte
  kPackedExponents,  // four UE8M0 bytes, neighbours along the columns, in an int32
  kInt32,
  kInt64,
  kE2M1,  // two 4-bit values in a byte, which counts as one element
};

enum class ScaleFormat : uint8_t { kFloat32, kPowerOfTwo, kUe8m0 };

// A batch of matrices. Strides are in bytes. A vector is one row.
struct View {
  char* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  Element element = Element::kFloat32;

  FP8BLK_HOST_DEVICE char* row(int64_t batch, int64_t row) const {
    return data + batch * batch_stride + row * row_stride;
  }

  FP8BLK_HOST_DEVICE char* at(int64_t batch, int64_t row_index, int64_t column) const {
    return row(batch, row_index) + column * column_stride;
  }

  // Where in its row a group's scale lies: packed scales hold four groups in a column.
  FP8BLK_HOST_DEVICE int64_t scale_offset(int64_t group) const {
    return element == Element::kPackedExponents ? (group >> 2) * column_stride + (group & 3)
                                                : group * column_stride;
  }

  // Whether these scales are sure to be powers of two.
  FP8BLK_HOST_DEVICE bool holds_exponents() const {
    return element == Element::kExponent || element == Element::kPackedExponents;
  }

  // Whether every row is dense and starts on 16 bytes, as TMA and vector accesses need.
  FP8BLK_HOST_DEVICE bool has_aligned_rows(int element_bytes) const {
    return column_stride == element_bytes &&
           (reinterpret_cast<uintptr_t>(data) | batch_stride | row_stride) % 16 == 0;
  }
};

FP8BLK_HOST_DEVICE constexpr int bytes_of(Element element) {
  switch (element) {
    case Element::kE4M3:
    case Element::kE2M1:
    case Element::kExponent:
      return 1;
    case Element::kBFloat16:
    case Element::kFloat16:
      return 2;
    case Element::kInt64:
      return 8;
    default:
      return 4;
  }
}

}  // namespace fp8blk
