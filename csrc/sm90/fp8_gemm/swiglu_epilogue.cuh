// Finishing a tile of a SwiGLU product, whose two slabs are gate and up: their activation, quantized. The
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

// Every form but the plain one, in passes over the sums. Leaves the results in the first slab.
template <class T>
__device__ __forceinline__ void activate_in_place(const SwigluParams& swiglu, const Tile& tile, int n,
                                                  Accumulator<T>& sum, int warp) {
  constexpr int kValues = T::kFragments * 4;
  const int lane = lane_index();
  const auto for_each = [&](auto f) {
#pragma unroll
    for (int i = 0; i < 2 * kValues; ++i) {
      float& value = sum[i / kValues][i % kValues];
      value = f(value, i / kValues, i % kValues);
    }
  };
  if (swiglu.rounded_to == Element::kBFloat16) {
    for_each([](float value, int, int) { return as_stored<Element::kBFloat16>(value); });
  } else {
    for_each([](float value, int, int) { return as_stored<Element::kFloat16>(value); });
  }
  if (swiglu.row_factors != nullptr) {
    const int row = tile.row + 16 * warp + lane / 4;
    const float factors[] = {__ldcg(swiglu.row_factors + min(row, tile.row_end - 1)),
                             __ldcg(swiglu.row_factors + min(row + 8, tile.row_end - 1))};
    for_each([&](float value, int, int i) { return __fmul_rn(value, factors[i / 2 % 2]); });
  }
  if (const View& bias = swiglu.bias; bias.data != nullptr) {
    uint32_t bits[8];  // the lane's column of each 32, of gate and then of up
    with_bits_type(bias.element, [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int column = (i / 4 * n + tile.column) / 2 + i % 4 * 32 + lane;
        bits[i] = *reinterpret_cast<const Bits*>(bias.at(0, tile.batch, column));
      }
    });
    float own[8], pair[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] = bits_to_float(bits[i], bias.element);
    for_each([&](float value, int slab, int i) {
      if (i % 4 < 2)
        pair[i % 2] = __shfl_sync(~0u, own[4 * slab + i / 16], i / 4 % 4 * 8 + lane % 4 * 2 + i % 2);
      return __fadd_rn(value, pair[i % 2]);
    });
  }
  __builtin_assume(swiglu.activation.kind != Activation::Kind::kRelu2);
  activate(sum[0], sum[1], swiglu.activation);
}

// Quantizes one of a lane's two rows into shared memory, and returns its scale. The row lies in four lanes,
// which have two values of each fragment. It has no branch, so that the two rows' latencies overlap.
template <class T, bool kPlain>
__device__ __forceinline__ float stage_swiglu_row(const Accumulator<T>& sum, int half, ScaleFormat format,
                                                  char* staged) {
  constexpr int kStrips = T::kFragments * 2 / kStrip;
  constexpr auto rounded = as_stored<Element::kBFloat16>;
  Strip values[kStrips];
  float amax = 0;
#pragma unroll
  for (int place = 0; place < kStrips * kStrip; ++place) {
    const int i = place / 2 * 4 + half * 2 + place % 2;
    const float value = kPlain ? plain_swiglu(rounded(sum[0][i]), rounded(sum[1][i])) : sum[0][i];
    values[place / kStrip][place % kStrip] = value;
    amax = max_or_nan(amax, fabsf(value));
  }
  const float scale = scale_for</*kTinyScales=*/false>(max_over_lanes(amax, 4), kDefaultEps, format);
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

template <class T, bool kPlain>
__device__ __forceinline__ void store_swiglu_rows(const Arguments& args, const Tile& tile,
                                                  const Accumulator<T>& sum, int warp) {
  const GemmParams& params = args.params;
  const unsigned top = tile.row + 16 * warp, group = unsigned(tile.column) / T::kWeights, lane = lane_index();
  const unsigned row_end = tile.row_end;
  const unsigned scale_row = top + lane % 4 * 8 + lane / 4;
  char* scale_to = params.swiglu.scales.at(0, scale_row, group);
  char* to = params.out.row(0, top + lane / 8) + group * kBlockK + lane % 8 * 16;
  char* staged = Shared<T>{args.layout}.staging() + 16 * warp * kSwigluPitch;

  __syncwarp();  // the tile before has left
  const float upper_scale = stage_swiglu_row<T, kPlain>(sum, 0, params.swiglu.format, staged);
  const float lower_scale = stage_swiglu_row<T, kPlain>(sum, 1, params.swiglu.format, staged);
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
                                                  Accumulator<T>& sum, int warp) {
  const SwigluParams& swiglu = args.params.swiglu;
  const int n = args.params.shape.n;
  if (tile.row + 16 * warp >= tile.row_end || tile.column >= n) return;
  if (swiglu.is_plain()) return store_swiglu_rows<T, true>(args, tile, sum, warp);
  activate_in_place<T>(swiglu, tile, n, sum, warp);
  store_swiglu_rows<T, false>(args, tile, sum, warp);
}

}  // namespace fp8blk::sm90::fp8
