// Turns a tile of the experts' first product into tokens of the second. Its halves are gate and up for 64
// activations, so a group of 128 lies in the pair of CTAs, which tell each other their largest magnitudes.
#pragma once

#include "quantize/activation.cuh"
#include "quantize/encode.cuh"
#include "sm90/mxfp4_gemm/prefill/epilogue.cuh"

namespace fp8blk::sm90::mxfp4::prefill {

template <Element kElement>
__device__ __forceinline__ void round_as_stored(Sums& sums) {
#pragma unroll
  for (int i = 0; i < kWeights; ++i) {
    float& sum = sums[i / (kWeights / 2)][i % (kWeights / 2)];
    sum = kElement == Element::kBFloat16 ? __uint_as_float(pack_pair(0, sum, kElement))
                                         : bits_to_float(pack_pair(sum, 0, kElement), kElement);
  }
}

// Leaves the activations in the first half.
__device__ __forceinline__ void activate_sums(const Arguments& args, const Item& item, int warp, int rows,
                                              Sums& sums) {
  const SwigluParams& swiglu = args.swiglu;
  swiglu.rounded_to == Element::kBFloat16 ? round_as_stored<Element::kBFloat16>(sums)
                                          : round_as_stored<Element::kFloat16>(sums);
  if (swiglu.row_factors != nullptr) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float factor = swiglu.row_factors[item.row + min(first_token(warp) + row_offset(row), rows - 1)];
#pragma unroll
      for (int i = 0; i < 2 * kStrip; ++i) {
        float& sum = sum_at(sums, row, i / kStrip, i % kStrip);
        sum = __fmul_rn(sum, factor);
      }
    }
  }
  if (swiglu.bias.data != nullptr) add_bias(args, item, swiglu.bias, sums);
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) {
    if (16 * warp + row_offset(2 * slab) >= rows) break;
    using Half = float[2 * kStrip];
    Half gate, up;
#pragma unroll
    for (int i = 0; i < 2 * kStrip; ++i) gate[i] = sums[slab][i], up[i] = sums[slab][2 * kStrip + i];
    if (swiglu.activation.is_plain_swiglu()) {
#pragma unroll
      for (int i = 0; i < 2 * kStrip; ++i) gate[i] = plain_swiglu(gate[i], up[i]);
    } else {
      __builtin_assume(swiglu.activation.kind != Activation::Kind::kRelu2);
      activate(gate, up, swiglu.activation);
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrip; ++i) sums[slab][i] = gate[i];
  }
  if (const int count = args.half_step - strip_column(args, item, 0); count < kStrip) {
#pragma unroll
    for (int i = 0; i < kThreadRows * kStrip; ++i) {
      if (i % kStrip >= count) sum_at(sums, i / kStrip, 0, i % kStrip) = 0;
    }
  }
  __syncwarp();
}

// `exchanges` counts those of this warp. Its partner is at most one ahead, so two buffers are enough.
template <class T>
__device__ __forceinline__ void store_activations(const Arguments& args, const Item& item, int warp,
                                                  Sums& sums, uint32_t& exchanges) {
  auto& shared = T::shared();
  const int rows = uniform(item.rows), own_row = lane_index() % 4;
  if (16 * warp >= rows) return;
  activate_sums(args, item, warp, rows, sums);

  float amax = 0;
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kStrip; ++i) largest = max_or_nan(largest, fabsf(sum_at(sums, row, 0, i)));
    largest = max_over_lanes(largest, 4);
    if (row == own_row) amax = largest;
  }
  const Barrier& full = shared.amaxes_full[exchanges % 2][warp];
  const float* partners = &shared.partner_amaxes[exchanges % 2][threadIdx.x];
  send(__float_as_uint(amax), address_in(pair_rank() ^ 1, partners), address_in(pair_rank() ^ 1, &full));
  if (lane_index() == 0) full.arrive_and_expect_tx(32 * sizeof(float));
  __syncwarp();
  wait(full, exchanges++ / 2 % 2);
  const float scale =
      scale_for</*kTinyScales=*/false>(max_or_nan(amax, *partners), kDefaultEps, args.swiglu.format);
  if (const int row = first_token(warp) + row_offset(own_row); row < rows && pair_rank() == 0)
    *reinterpret_cast<float*>(args.swiglu.scales.at(0, item.row + row, item.column / kBlockK)) = scale;

  char* to = args.out.row(0, item.row + first_token(warp)) + strip_column(args, item, 0);
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    if (row % 2 == 0 && 16 * warp + row_offset(row) >= rows) break;
    Strip strip;
    copy_strip(strip, sums, row, 0);
    const uint4 codes = encode_strip</*kTinyScales=*/false>(strip, __shfl_sync(~0u, scale, row, 4));
    if (first_token(warp) + row_offset(row) < rows)
      *reinterpret_cast<uint4*>(to + row_offset(row) * args.out.row_stride) = codes;
  }
}

}  // namespace fp8blk::sm90::mxfp4::prefill
