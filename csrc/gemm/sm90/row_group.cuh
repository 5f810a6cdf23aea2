// Quantizing with a lane to a row, which needs no shuffles. The rows lie in shared memory as TMA leaves them:
// in two boxes of 64 values each, with the 128-byte swizzle.
#pragma once

#include "gemm/sm90/barriers.cuh"
#include "quantize/encode_short.cuh"

namespace fp8blk::sm90 {

constexpr int kStripsInGroup = kBlockK / kStrip;

// 16 bytes of this lane's row, in a box that starts with its warp's rows.
__device__ __forceinline__ uint4& own_chunk(char* box, int chunk) {
  return *reinterpret_cast<uint4*>(box + lane_index() * 128 + (chunk ^ lane_index() % 8) * 16);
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
    for (int i = 0; i < 2 * kStripsInGroup; ++i) {
      const uint4 four = own_chunk(first_box + i / 8 * box_stride, i % 8);
      uint32_t* words = raw_[i / 2].words + i % 2 * 4;
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
      if (i % 2 == 1) magnitudes = larger_magnitudes<kElement>(magnitudes, largest_magnitudes(raw_[i / 2]));
    }
    return magnitudes;
  }

  RawStrip<kElement> raw_[kStripsInGroup];
  const ShortEncoder<kElement> encoder_;
};

}  // namespace fp8blk::sm90
