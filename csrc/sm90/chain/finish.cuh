// From a product's sums to the next one's tokens, a group of 128 values at a time. 16 lanes take a token.
//
// A norm's factor needs the whole row, but is the same for all of it. So the values are quantized without
// it, which changes only their scales, and the next product's sums are multiplied by it.
#pragma once

#include "common/warp_sum.cuh"
#include "quantize/activation.cuh"
#include "quantize/encode.cuh"
#include "sm90/chain/shared_memory.cuh"

namespace fp8blk::sm90::chain {

template <Element kElement>
class Finisher {
 public:
  // A lane past the last token repeats that token's work, and stores nothing.
  __device__ __forceinline__ Finisher(const Arguments& args, int group)
      : args_(args),
        group_(group),
        token_(min(int(threadIdx.x / kLanes), args.params.tokens - 1)),
        lane_(threadIdx.x % kLanes),
        stores_(threadIdx.x / kLanes < args.params.tokens) {}

  static __device__ __forceinline__ bool needs_warp(const Arguments& args, int warp) {
    return warp * 32 / kLanes < args.params.tokens;
  }

  __device__ __forceinline__ void take_input() const {
    Values values;
    unpack(load(args_.params.x, token_), values);
    pass_on(0, values, {}, {});
  }

  __device__ __forceinline__ void finish_step(int index) const {
    const Params& params = args_.params;
    const bool is_end = index + 1 == kSteps;
    const Product& next = params.products[is_end ? index : index + 1];
    // All loads leave together: each wait for one takes about a microsecond.
    const uint4 added = is_end ? load(params.bias, 0) : load(next.residual, token_);
    const uint4 weight = is_end ? uint4{} : load(next.norm_weight, 0);
    Values values;
    read_sums(index, values);
    if (!is_end) return pass_on(index + 1, values, added, weight);
    add(values, added);
    if (stores_) *place_in(params.out, token_) = pack(values);
  }

 private:
  static constexpr int kLanes = kFinishThreads / kTokens, kCount = kBlockK / kLanes;
  using Values = float[kCount];

  __device__ __forceinline__ uint4* place_in(const View& view, int row) const {
    return reinterpret_cast<uint4*>(view.row(0, row)) + group_ * kLanes + lane_;
  }
  __device__ __forceinline__ uint4 load(const View& view, int row) const {
    return view.data != nullptr ? *place_in(view, row) : uint4{};
  }

  static __device__ __forceinline__ uint4 pack(const Values& values) {
    const auto word = [&](int i) { return pack_pair(values[2 * i], values[2 * i + 1], kElement); };
    return {word(0), word(1), word(2), word(3)};
  }
  static __device__ __forceinline__ void unpack(uint4 packed, Values& values) {
    Strip strip;
    RawStrip<kElement>{{packed.x, packed.y, packed.z, packed.w}}.to_floats(strip);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = strip[i];
  }
  static __device__ __forceinline__ void round(Values& values) { unpack(pack(values), values); }
  static __device__ __forceinline__ void add(Values& values, uint4 packed) {
    Values others;
    unpack(packed, others);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = __fadd_rn(values[i], others[i]);
  }

  // Adds up two runs of segments, each in the order of K, whichever CTA came last.
  __device__ __forceinline__ void add_segments(const Run (&runs)[2], Values (&sums)[2]) const {
    constexpr int kAtOnce = 3, kQuads = kCount / 4, kPlaceQuads = kTokens * kTileRows / 4;
    const float4* own = args_.at<float4>(args_.plan.sums) + (token_ * kLanes + lane_) * kQuads;
    const float4* from[2] = {own + runs[0].begin * kPlaceQuads, own + runs[1].begin * kPlaceQuads};
    int left[2] = {runs[0].end - runs[0].begin, runs[1].end - runs[1].begin};
#pragma unroll 1
    do {
      float4 quads[2][kAtOnce * kQuads];
#pragma unroll
      for (int run = 0; run < 2; ++run) {
#pragma unroll
        for (int i = 0; i < kAtOnce * kQuads; ++i) {
          if (i / kQuads < left[run]) quads[run][i] = from[run][i / kQuads * kPlaceQuads + i % kQuads];
        }
      }
#pragma unroll
      for (int run = 0; run < 2; ++run) {
#pragma unroll
        for (int i = 0; i < kAtOnce * kQuads; ++i) {
          const float4& quad = quads[run][i];
          float* to = sums[run] + i % kQuads * 4;
          if (i / kQuads < left[run]) to[0] += quad.x, to[1] += quad.y, to[2] += quad.z, to[3] += quad.w;
        }
        left[run] -= kAtOnce, from[run] += kAtOnce * kPlaceQuads;
      }
    } while (max(left[0], left[1]) > 0);
  }

  __device__ __forceinline__ void read_sums(int index, Values& values) const {
    const Step& step = args_.plan.steps[index];
    const Product& product = args_.params.products[index];
    const int units = product.norm_weight.data != nullptr ? step.depth : 0;
    const float2* squares = args_.at<float2>(step.squares) + token_ * step.depth;
    const auto squares_of = [&](int unit) { return unit < units ? squares[unit] : float2{}; };
    const float2 first = squares_of(lane_), second = squares_of(kLanes + lane_);

    // Gate and up, or the halves of one tile's segments.
    Run runs[2] = {step.places_of(group_ << step.is_gated), step.places_of(2 * group_ + 1)};
    if (!step.is_gated) {
      runs[1] = {(runs[0].begin + runs[0].end) / 2, runs[0].end};
      runs[0].end = runs[1].begin;
    }
    Values sums[2] = {};
    add_segments(runs, sums);

    float total = first.x + first.y + (second.x + second.y);
#pragma unroll 1
    for (int unit = 2 * kLanes + lane_; unit < units; unit += kLanes)
      total += squares[unit].x + squares[unit].y;
    const float factor =
        units > 0 ? rsqrtf(__fdividef(sum_over_lanes<kLanes>(total), product.k) + args_.params.norm_eps) : 1;
    if (step.is_gated) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[0][i] *= factor, sums[1][i] *= factor;
      round(sums[0]), round(sums[1]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = plain_swiglu(sums[0][i], sums[1][i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = __fmul_rn(sums[0][i] + sums[1][i], factor);
    }
  }

  // Makes the values step `index`'s input.
  __device__ __forceinline__ void pass_on(int index, Values& values, uint4 residual, uint4 weight) const {
    const Step& step = args_.plan.steps[index];
    const bool has_norm = index > 0 && args_.params.products[index].norm_weight.data != nullptr;
    float squares = 0;
    if (has_norm) {
      round(values), add(values, residual);
      if (stores_) *place_in(args_.params.total, token_) = pack(values);
      Values weights;
      round(values), unpack(weight, weights);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        squares = __fmaf_rn(values[i], values[i], squares), values[i] *= weights[i];
    }
    Strip strip = {};
    float amax = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) strip[i] = values[i], amax = max_or_nan(amax, fabsf(values[i]));
    amax = max_over_lanes(amax, kLanes), squares = sum_over_lanes<kLanes>(squares);
    // Values that are yet to be normalized get the lowest floor that this arithmetic allows.
    const float scale =
        scale_for</*kTinyScales=*/false>(amax, has_norm ? 0x1p-50f : kDefaultEps, ScaleFormat::kFloat32);
    const uint4 codes = encode_strip</*kTinyScales=*/false>(strip, scale);
    if (!stores_) return;
    TokenUnit& unit = args_.at<TokenUnit>(step.input)[group_ / kUnitBlocks];
    const int block = group_ % kUnitBlocks;
    reinterpret_cast<uint2*>(unit.codes[block][token_])[lane_ ^ token_ % 8 * 2] = {codes.x, codes.y};
    if (lane_ > 0) return;
    unit.scales[block][token_] = scale;
    if (has_norm) args_.at<float>(step.squares)[token_ * step.depth * kUnitBlocks + group_] = squares;
  }

  const Arguments& args_;
  const unsigned group_, token_, lane_;
  const bool stores_;
};

}  // namespace fp8blk::sm90::chain
