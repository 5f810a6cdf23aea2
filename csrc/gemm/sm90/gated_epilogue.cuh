// Finishing a tile of a gated product, whose two slabs are gate and up: SiLU(gate) * up, quantized. The
// arithmetic is that of storing the tile and then running gated_quantize on it, bit for bit.
#pragma once

#include "gemm/sm90/shared_memory.cuh"
#include "quantize/activation.cuh"
#include "quantize/encode.cuh"

namespace fp8blk::sm90 {

// A row's values lie in four lanes, two from each fragment. `half` is which of the lane's two rows.
template <class T, Element kElement>
__device__ __forceinline__ float quantize_gated_row(const Accumulator<T>& sum, int half, float factor,
                                                    char* codes) {
  constexpr int kPairs = kStrip / 2, kStrips = T::kFragments / kPairs;
  Strip values[kStrips];
  float amax = 0;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const auto stored = [&](int slab, Strip& to) {
      RawStrip<kElement> raw;
#pragma unroll
      for (int i = 0; i < kStrip; ++i) to[i] = sum[slab][4 * (strip * kPairs + i / 2) + 2 * half + i % 2];
      raw.round(to), raw.widen(to);
    };
    Strip up;
    stored(0, values[strip]), stored(1, up);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      float& value = values[strip][i];
      value = activate<Activation::kSilu>(value * factor) * (up[i] * factor);
      amax = max_or_nan(amax, fabsf(value));
    }
  }
  const float scale = scale_for(max_over_lanes(amax, 4), kDefaultEps, ScaleFormat::kFloat32);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const uint4 bytes = encode_strip</*kTinyScales=*/false>(values[strip], scale);
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair)
      reinterpret_cast<uint16_t*>(codes)[4 * (strip * kPairs + pair)] = words[pair / 2] >> pair % 2 * 16;
  }
  return scale;
}

template <class T>
__device__ __forceinline__ void store_gated_tile(const Arguments& args, const Tile& tile,
                                                 const Accumulator<T>& sum, int warp) {
  const GemmParams& params = args.params;
  const int top = tile.row + 16 * warp, group = tile.column / T::kWeights, lane = lane_index();
  if (top >= tile.row_end || tile.column >= params.shape.n) return;
  char* staged = Shared<T>{args.layout}.staging() + 16 * warp * kGatedPitch;
  __syncwarp();  // the tile before has left
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = 8 * half + lane / 4, row = min(top + own, tile.row_end - 1);
    const float factor = params.gate.row_factors != nullptr ? __ldcg(params.gate.row_factors + row) : 1;
    char* codes = staged + own * kGatedPitch + lane % 4 * 2;
    const float scale = params.gate.rounded_to == Element::kBFloat16
                            ? quantize_gated_row<T, Element::kBFloat16>(sum, half, factor, codes)
                            : quantize_gated_row<T, Element::kFloat16>(sum, half, factor, codes);
    if (lane % 4 == 0 && row == top + own)
      *reinterpret_cast<float*>(params.gate.scales.at(0, row, group)) = scale;
  }
  __syncwarp();
#pragma unroll
  for (int own = lane / 8; own < 16; own += 4) {
    const uint4 codes = *reinterpret_cast<const uint4*>(staged + own * kGatedPitch + lane % 8 * 16);
    if (top + own < tile.row_end)
      reinterpret_cast<uint4*>(params.out.row(0, top + own) + group * kBlockK)[lane % 8] = codes;
  }
}

}  // namespace fp8blk::sm90
