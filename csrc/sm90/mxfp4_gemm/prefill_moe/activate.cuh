// Turns a staged tile of the first product into tokens of the second. Its slabs are gate and up for 64
// activations, so a group of 128 lies in the pair of CTAs, which tell each other their largest magnitudes.
#pragma once

#include "quantize/activation.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

// For one of the weights in the slab of the thread's warpgroup.
__device__ __forceinline__ float load_bias(const Arguments& args, const Item& item, int tile) {
  const Tiling& tiling = args.up.tiling;
  const int gate = tiling.weight_of(tile, threadIdx.x % kSlabRows);
  if (gate >= tiling.inner) return 0;
  return load_float(args.bias.at(0, item.expert, gate + threadIdx.x / 128 * tiling.inner), args.bias.element);
}

// A strip of each slab, in 16 bits.
struct StagedStrips {
  uint32_t gate[kStrip / 2], up[kStrip / 2];

  // The lane's runs lie 16 weights apart. `offset` is that of the first.
  __device__ __forceinline__ void load(const char* gates, const char* ups, int offset) {
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const uint2 a = *reinterpret_cast<const uint2*>(gates + (offset ^ 32 * run));
      const uint2 b = *reinterpret_cast<const uint2*>(ups + (offset ^ 32 * run));
      gate[2 * run] = a.x, gate[2 * run + 1] = a.y, up[2 * run] = b.x, up[2 * run + 1] = b.y;
    }
  }

  template <Element kElement>
  __device__ __forceinline__ void to_floats(Strip& gates, Strip& ups) const {
    RawStrip<kElement> raws[2];
#pragma unroll
    for (int i = 0; i < kStrip / 2; ++i) raws[0].words[i] = gate[i], raws[1].words[i] = up[i];
    raws[0].to_floats(gates), raws[1].to_floats(ups);
  }
};

__device__ __forceinline__ void add_bias(Strip& values, const Stage& stage) {
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    const float4 four = reinterpret_cast<const float4*>(stage.bias)[4 * run + lane_index() % 4];
    const float bias[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[kRun * run + i] = __fadd_rn(values[kRun * run + i], bias[i]);
  }
}

__device__ __forceinline__ float largest_magnitude(const Strip& values) {
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < kStrip; ++i) largest[i % 2] = max_or_nan(largest[i % 2], fabsf(values[i]));
  return max_or_nan(largest[0], largest[1]);
}

// Activates the lane's strip in each of the warp's `rounds`, and perhaps in one more, which is not stored.
template <ActivationCase kCase, int kRounds>
__device__ __forceinline__ void activate_rounds(const Arguments& args, ResultStages stages, int rounds,
                                                int row, int first_row, Strip (&activations)[kRounds],
                                                float (&amaxes)[kRounds]) {
  Stage &gates = *stages.first, &ups = *stages.second;
  const int offset = row * kBlockK + (lane_index() % 4 * 8 ^ (row & 7) * 16);
  StagedStrips staged;
  const auto load = [&](int round) {
    const int below = min(round, rounds - 1) * kRoundRows * kBlockK;
    staged.load(gates.rows() + below, ups.rows() + below, offset);
  };
  load(0);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    // Without a branch between them, two rounds overlap.
    if ((kCase == ActivationCase::kAny || round % 2 == 0) && round >= rounds) break;
    Strip &gate = activations[round], up;
    kCase != ActivationCase::kAny || args.element == Element::kBFloat16
        ? staged.to_floats<Element::kBFloat16>(gate, up)
        : staged.to_floats<Element::kFloat16>(gate, up);
    if (round + 1 < kRounds) load(round + 1);
    if (kCase == ActivationCase::kAny && args.row_weights != nullptr) {
      const float factor = args.row_weights[first_row + row + round * kRoundRows];
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] = __fmul_rn(gate[i], factor), up[i] = __fmul_rn(up[i], factor);
    }
    if constexpr (kCase == ActivationCase::kPlainBFloat16) {
#pragma unroll
      for (int i = 0; i < kStrip; ++i) gate[i] = plain_swiglu(gate[i], up[i]);
    } else {
      if (args.bias.data != nullptr) add_bias(gate, gates), add_bias(up, ups);
      Activation activation = args.activation;
      if (kCase == ActivationCase::kSiluBFloat16) activation.kind = Activation::Kind::kSilu;
      __builtin_assume(activation.kind != Activation::Kind::kRelu2);
      activate(gate, up, activation);
    }
    amaxes[round] = largest_magnitude(gate);
  }
}

// Replaces the largest magnitudes of the lane's strips by those of their groups. `exchanges` counts those of
// this warp. Its partner is at most one ahead, so two buffers are enough.
template <int kRounds>
__device__ __forceinline__ void join_amaxes(float (&amaxes)[kRounds], int warp, uint32_t& exchanges) {
#pragma unroll
  for (float& amax : amaxes) amax = max_over_lanes(amax, 4);
  const Barrier& full = shared().amaxes_full[exchanges % 2][warp];
  const float* partners = shared().partner_amaxes[exchanges % 2][threadIdx.x / 4];
  const uint32_t to = address_in(pair_rank() ^ 1, partners), barrier = address_in(pair_rank() ^ 1, &full);
  if (lane_index() % 4 == 0) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      send(__float_as_uint(amaxes[round]), to + 4 * round, barrier);
    full.arrive_and_expect_tx(sizeof(amaxes));
  }
  __syncwarp();
  wait(full, exchanges++ / 2 % 2);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) amaxes[round] = max_or_nan(amaxes[round], partners[round]);
}

template <int kTokens>
__device__ __forceinline__ void store_activations(const Arguments& args, const Item& item, int tile, int warp,
                                                  ResultStages stages, uint32_t& exchanges) {
  constexpr int kRounds = ceil_div(kTokens, kRoundRows);
  const int rounds = unsigned(uniform<int>(item.rows) - 8 * warp + kRoundRows - 1) / kRoundRows;
  if (rounds == 0) return cutlass::arch::fence_view_async_shared();
  // The rows of half a warp are two apart, and so in different banks.
  const unsigned lane = recomputed_from(lane_index());
  const int row = 8 * warp + lane / 4 % 4 * 2 + lane / 16, first_row = item.row;
  Strip activations[kRounds] = {};
  float amaxes[kRounds] = {};
  if (args.activation_case == ActivationCase::kPlainBFloat16) {
    activate_rounds<ActivationCase::kPlainBFloat16>(args, stages, rounds, row, first_row, activations,
                                                    amaxes);
  } else if (args.activation_case == ActivationCase::kSiluBFloat16) {
    activate_rounds<ActivationCase::kSiluBFloat16>(args, stages, rounds, row, first_row, activations, amaxes);
  } else {
    activate_rounds<ActivationCase::kAny>(args, stages, rounds, row, first_row, activations, amaxes);
  }
  cutlass::arch::fence_view_async_shared();  // TMA will refill the stages
  join_amaxes(amaxes, warp, exchanges);
  const int block = unsigned(tile) / 2, strip = pair_rank() * 4 + lane % 4;
  uint4* codes = strip_in(args.down.tokens, block, first_row + row, strip);
  float* scales = scale_in(args.down.tokens, block, first_row + row);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (round % 2 == 0 && round >= rounds) break;
    const float scale = scale_for</*kTinyScales=*/false>(amaxes[round], kDefaultEps, args.format);
    uint4 strip_codes = encode_strip</*kTinyScales=*/false>(activations[round], scale);
    // Keeps the encoding out of the branch, so that two rounds overlap.
    asm volatile("" : "+r"(strip_codes.x), "+r"(strip_codes.y), "+r"(strip_codes.z), "+r"(strip_codes.w));
    if (round < rounds) codes[round * kRoundRows * kBlockStrips] = strip_codes;
    if (round < rounds && strip == 0) scales[round * kRoundRows] = shifted(scale);
  }
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
