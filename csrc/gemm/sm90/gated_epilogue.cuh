// Finishing a tile of a gated product, whose two slabs are gate and up: SiLU(gate) * up, quantized. The
// arithmetic is that of storing the tile and then running gated_quantize on it, bit for bit. The tensor cores
// idle meanwhile, so every instruction counts.
#pragma once

#include "gemm/sm90/shared_memory.cuh"
#include "quantize/activation.cuh"
#include "quantize/encode.cuh"

namespace fp8blk::sm90 {

// A lane's share of one of its two rows. The row lies in four lanes, which have two values of each fragment.
struct GatedRow {
  static constexpr int kStrips = kBlockK / 4 / kStrip;
  Strip values[kStrips];
  float amax = 0;
};

template <Element kElement>
__device__ __forceinline__ float as_stored(float value) {
  if constexpr (kElement == Element::kBFloat16) return __uint_as_float(pack_pair(0, value, kElement));
  return bits_to_float(pack_pair(value, 0, kElement), kElement);
}

template <class T, Element kElement>
__device__ __forceinline__ void activate_rows(const Accumulator<T>& sum, float upper_factor,
                                              float lower_factor, GatedRow (&rows)[2]) {
  static_assert(T::kFragments * 2 == GatedRow::kStrips * kStrip);
#pragma unroll
  for (int i = 0; i < 4 * T::kFragments; ++i) {
    const int half = i / 2 % 2, place = i / 4 * 2 + i % 2;
    const float factor = half == 0 ? upper_factor : lower_factor;
    const float value = activate<Activation::kSilu>(as_stored<kElement>(sum[0][i]) * factor) *
                        (as_stored<kElement>(sum[1][i]) * factor);
    rows[half].values[place / kStrip][place % kStrip] = value;
    rows[half].amax = max_or_nan(rows[half].amax, fabsf(value));
  }
}

// Each 16 staged codes are two fragments' pairs in turn.
__device__ __forceinline__ uint4 in_column_order(uint4 codes) {
  constexpr uint32_t kLow = 0x5410, kHigh = 0x7632;
  return {__byte_perm(codes.x, codes.y, kLow), __byte_perm(codes.z, codes.w, kLow),
          __byte_perm(codes.x, codes.y, kHigh), __byte_perm(codes.z, codes.w, kHigh)};
}

template <class T>
__device__ __forceinline__ void store_gated_tile(const Arguments& args, const Tile& tile,
                                                 const Accumulator<T>& sum, int warp) {
  const GemmParams& params = args.params;
  const int top = tile.row + 16 * warp, group = tile.column / T::kWeights, lane = lane_index();
  if (top >= tile.row_end || tile.column >= params.shape.n) return;

  GatedRow rows[2];
  const float* factors = params.gate.row_factors;
  const auto factor = [&](int half) {
    return factors != nullptr ? __ldcg(factors + min(top + 8 * half + lane / 4, tile.row_end - 1)) : 1;
  };
  if (params.gate.rounded_to != Element::kBFloat16) {
    activate_rows<T, Element::kFloat16>(sum, factor(0), factor(1), rows);
  } else if (factors != nullptr) {
    activate_rows<T, Element::kBFloat16>(sum, factor(0), factor(1), rows);
  } else {
    activate_rows<T, Element::kBFloat16>(sum, 1, 1, rows);
  }
  const float amax[] = {max_over_lanes(rows[0].amax, 4), max_over_lanes(rows[1].amax, 4)};
  const float scales[] = {scale_for(amax[0], kDefaultEps, ScaleFormat::kFloat32),
                          scale_for(amax[1], kDefaultEps, ScaleFormat::kFloat32)};

  char* staged = Shared<T>{args.layout}.staging() + 16 * warp * kGatedPitch;
  __syncwarp();  // the tile before has left
#pragma unroll
  for (int i = 0; i < 2 * GatedRow::kStrips; ++i) {
    const int half = i / GatedRow::kStrips, strip = i % GatedRow::kStrips;
    const uint4 codes = encode_strip</*kTinyScales=*/false>(rows[half].values[strip], scales[half]);
    char* to = staged + (8 * half + lane % 8) * kGatedPitch + (4 * strip + lane / 8) * 16;
    cute::SM90_U32x4_STSM_N::copy(codes.x, codes.y, codes.z, codes.w,
                                  *reinterpret_cast<cute::uint128_t*>(to));
  }
  if (const int row = top + lane % 4 * 8 + lane / 4; lane % 4 < 2 && row < tile.row_end)
    *reinterpret_cast<float*>(params.gate.scales.at(0, row, group)) = lane % 4 == 0 ? scales[0] : scales[1];
  __syncwarp();
  uint4 codes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    codes[i] = *reinterpret_cast<const uint4*>(staged + (4 * i + lane / 8) * kGatedPitch + lane % 8 * 16);
  char* to = params.out.row(0, top + lane / 8) + group * kBlockK + lane % 8 * 16;
#pragma unroll
  for (int i = 0; i < 4; ++i, to += 4 * params.out.row_stride) {
    if (top + 4 * i + lane / 8 < tile.row_end) *reinterpret_cast<uint4*>(to) = in_column_order(codes[i]);
  }
}

}  // namespace fp8blk::sm90
