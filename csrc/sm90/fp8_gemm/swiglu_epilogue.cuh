// Finishing a tile of a SwiGLU product, whose two slabs are gate and up: SiLU(gate) * up, quantized. The
// arithmetic is that of storing the tile and then running swiglu_quantize on it, bit for bit. The tensor
// cores idle meanwhile, so every instruction counts.
#pragma once

#include "quantize/activation.cuh"
#include "quantize/encode.cuh"
#include "sm90/fp8_gemm/shared_memory.cuh"

namespace fp8blk::sm90::fp8 {

template <Element kElement>
__device__ __forceinline__ float as_stored(float value) {
  if constexpr (kElement == Element::kBFloat16) return __uint_as_float(pack_pair(0, value, kElement));
  return bits_to_float(pack_pair(value, 0, kElement), kElement);
}

// Quantizes one of a lane's two rows into shared memory, and returns its scale. The row lies in four lanes,
// which have two values of each fragment. It has no branch, so that the two rows' latencies overlap.
template <class T, Element kElement>
__device__ __forceinline__ float stage_swiglu_row(const Accumulator<T>& sum, int half, float factor,
                                                  char* staged) {
  constexpr int kStrips = T::kFragments * 2 / kStrip;
  Strip values[kStrips];
  float amax = 0;
#pragma unroll
  for (int place = 0; place < kStrips * kStrip; ++place) {
    const int i = place / 2 * 4 + half * 2 + place % 2;
    const float value = activate<Activation::kSilu>(as_stored<kElement>(sum[0][i]) * factor) *
                        (as_stored<kElement>(sum[1][i]) * factor);
    values[place / kStrip][place % kStrip] = value;
    amax = max_or_nan(amax, fabsf(value));
  }
  const float scale =
      scale_for</*kTinyScales=*/false>(max_over_lanes(amax, 4), kDefaultEps, ScaleFormat::kFloat32);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const uint4 codes = encode_strip</*kTinyScales=*/false>(values[strip], scale);
    char* to = staged + (8 * half + lane_index() % 8) * kSwigluPitch + (4 * strip + lane_index() / 8) * 16;
    cute::SM90_U32x4_STSM_N::copy(codes.x, codes.y, codes.z, codes.w,
                                  *reinterpret_cast<cute::uint128_t*>(to));
  }
  return scale;
}

// Each 16 staged codes are two fragments' pairs in turn.
__device__ __forceinline__ uint4 in_column_order(uint4 codes) {
  constexpr uint32_t kLow = 0x5410, kHigh = 0x7632;
  return {__byte_perm(codes.x, codes.y, kLow), __byte_perm(codes.z, codes.w, kLow),
          __byte_perm(codes.x, codes.y, kHigh), __byte_perm(codes.z, codes.w, kHigh)};
}

template <class T, Element kElement, bool kHasFactors>
__device__ __forceinline__ void store_swiglu_rows(const Arguments& args, const Tile& tile,
                                                  const Accumulator<T>& sum, int warp) {
  const GemmParams& params = args.params;
  const unsigned top = tile.row + 16 * warp, group = unsigned(tile.column) / T::kWeights, lane = lane_index();
  const unsigned row_end = tile.row_end;
  const float* factors = params.swiglu.row_factors;
  const auto factor = [&](int half) {
    return kHasFactors && factors != nullptr ? __ldcg(factors + min(top + 8 * half + lane / 4, row_end - 1))
                                             : 1;
  };
  const float upper_factor = factor(0), lower_factor = factor(1);
  const unsigned scale_row = top + lane % 4 * 8 + lane / 4;
  char* scale_to = params.swiglu.scales.at(0, scale_row, group);
  char* to = params.out.row(0, top + lane / 8) + group * kBlockK + lane % 8 * 16;
  char* staged = Shared<T>{args.layout}.staging() + 16 * warp * kSwigluPitch;

  __syncwarp();  // the tile before has left
  const float upper_scale = stage_swiglu_row<T, kElement>(sum, 0, upper_factor, staged);
  const float lower_scale = stage_swiglu_row<T, kElement>(sum, 1, lower_factor, staged);
  __syncwarp();
  uint4 codes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    codes[i] = *reinterpret_cast<const uint4*>(staged + (4 * i + lane / 8) * kSwigluPitch + lane % 8 * 16);
  if (lane % 4 < 2 && scale_row < row_end)
    *reinterpret_cast<float*>(scale_to) = lane % 4 == 0 ? upper_scale : lower_scale;
#pragma unroll
  for (int i = 0; i < 4; ++i, to += 4 * params.out.row_stride) {
    if (top + 4 * i + lane / 8 < row_end) *reinterpret_cast<uint4*>(to) = in_column_order(codes[i]);
  }
}

template <class T>
__device__ __forceinline__ void store_swiglu_tile(const Arguments& args, const Tile& tile,
                                                  const Accumulator<T>& sum, int warp) {
  const GemmParams& params = args.params;
  if (tile.row + 16 * warp >= tile.row_end || tile.column >= params.shape.n) return;
  if (params.swiglu.rounded_to != Element::kBFloat16) {
    store_swiglu_rows<T, Element::kFloat16, true>(args, tile, sum, warp);
  } else if (params.swiglu.row_factors != nullptr) {
    store_swiglu_rows<T, Element::kBFloat16, true>(args, tile, sum, warp);
  } else {
    store_swiglu_rows<T, Element::kBFloat16, false>(args, tile, sum, warp);
  }
}

}  // namespace fp8blk::sm90::fp8
