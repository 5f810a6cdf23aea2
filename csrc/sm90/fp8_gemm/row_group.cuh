// Quantizing with a lane to a row, which needs no shuffles. The rows lie in shared memory as TMA leaves them:
// in two boxes of 64 values each, with the 128-byte swizzle.
#pragma once

#include "quantize/encode_short.cuh"
#include "sm90/common/barriers.cuh"

namespace fp8blk::sm90::fp8 {

constexpr int kStripsInGroup = kBlockK / kStrip;

// 16 bytes of this lane's row, in a box that starts with its warp's rows.
__device__ __forceinline__ uint4& own_chunk(char* box, int chunk) {
  return *reinterpret_cast<uint4*>(box + lane_index() * 128 + (chunk ^ lane_index() % 8) * 16);
}

template <Element kElement>
__device__ __forceinline__ RawStrip<kElement> own_strip(char* first_box, int box_stride, int strip) {
  char* box = first_box + strip / 4 * box_stride;
  const uint4 low = own_chunk(box, strip % 4 * 2), high = own_chunk(box, strip % 4 * 2 + 1);
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// A group of kBlockK values in one lane's registers.
template <Element kElement>
class RowGroup {
 public:
  __device__ __forceinline__ RowGroup(char* first_box, int box_stride, ScaleFormat format)
      : encoder_(load(first_box, box_stride), format) {}

  __device__ __forceinline__ float scale() const { return encoder_.scale; }
  __device__ __forceinline__ uint4 codes(int strip) const { return encoder_.encode(raw_[strip]); }

 private:
  // Gives the largest magnitudes.
  __device__ __forceinline__ uint32_t load(char* first_box, int box_stride) {
    uint32_t magnitudes = 0;
#pragma unroll
    for (int i = 0; i < kStripsInGroup; ++i) {
      raw_[i] = own_strip<kElement>(first_box, box_stride, i);
      magnitudes = larger_magnitudes<kElement>(magnitudes, largest_magnitudes(raw_[i]));
    }
    return magnitudes;
  }

  RawStrip<kElement> raw_[kStripsInGroup];
  const ShortEncoder<kElement> encoder_;
};

}  // namespace fp8blk::sm90::fp8
