// A warpgroup's slab in its part of K. Usually each weight's exponents there all lie near their largest. The
// sums are then kept relative to that one, and promotion multiplies by the token's scale alone.
#pragma once

#include "sm90/mxfp4_gemm/decode/load_exponents.cuh"

namespace fp8blk::sm90::mxfp4::decode {

template <class T>
class Mainloop {
  static constexpr int kWidth = T::kTokens;

 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, const MathWarp<T>& warp)
      : args_(args), warp_(warp) {}

  // The sums are yet to be multiplied by the `scales` of their weights.
  __device__ __forceinline__ void run(Sums<kWidth>& sums, const uint32_t (&tops)[2], bool strays,
                                      float (&scales)[2]) const {
    const int shift = args_.shifts_scales ? kScaleShift : 0;
    if (__builtin_expect(strays, 0)) {
      for_each_block([&](uint32_t exponents, auto start, auto scales_at) {
        const auto exponents_of = [&](int i) {
          const uint32_t word = shared_at<uint32_t>((exponents & ~3) + 4 * i);
          return BlockExponents{word, largest_byte(word)};
        };
        multiply_any_exponents<kWidth>(sums, warp_.index / 4, exponents_of, scale_for_top, start,
                                       [&](int first) { return unshifted(scales_at(first), shift); });
      });
      scales[0] = scales[1] = 1;
      return;
    }
    for_each_block([&](uint32_t exponents, auto start, auto scales_at) {
      const auto table = [&](int i) { return table_for(tops[i] - shared_at<uint8_t>(exponents + 4 * i)); };
      const auto by_token_alone = [](int, float scale) { return scale; };
      Sums<kWidth> partial;
      start(partial, {table(0), table(1)});
      if constexpr (kWidth <= 64) {  // registers allow the scales to be loaded meanwhile
        float4 held[ceil_div(kWidth, 16)];
#pragma unroll
        for (int first = 0; first < kWidth; first += 16) held[first / 16] = scales_at(first);
        cute::warpgroup_wait<0>();
        promote<kWidth>(sums, partial, [&](int first) { return held[first / 16]; }, by_token_alone);
      } else {
        cute::warpgroup_wait<0>();
        promote<kWidth>(sums, partial, scales_at, by_token_alone);
      }
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = scale_for_reference(tops[i], shift);
  }

 private:
  // `multiply` gets the address of the exponent of the thread's group in its first weight. That in its second
  // is a word on.
  template <class F>
  __device__ __forceinline__ void for_each_block(F multiply) const {
    const Part<T>& part = warp_.part;
    const Control& control = control_block();
    const int group = lane_index() % 4;
    const uint32_t tokens = wgmma_address(part.stages);
    const uint32_t codes = kept_address(part.stages + kWidth * kBlockK + 16 * group +
                                        (warp_.band * kWarpRows + own_weight(0)) * kWeightBlockBytes);
    uint32_t scales = kept_address(part.scales + 4 * group);
    uint32_t exponents = kept_address(reinterpret_cast<char*>(quad_exponents(args_, warp_)) + group);
    Cursor stage;
#pragma unroll 1
    for (int block = 0; block < part.blocks; ++block, stage.advance(args_.stages)) {
      const uint32_t offset = stage.index * args_.layout.stage_bytes;
      stage.wait_full(control.stage_full[part.index]);
      multiply(
          exponents,
          [&](Sums<kWidth>& partial, const Table(&tables)[2]) {
            start_slab<kWidth>(partial, tables, tokens + offset / 16, [&](int i) {
              return &shared_at<uint4>((codes ^ i * kWeightBlockBytes) + offset);
            });
          },
          [&](int first) { return shared_at<float4>(scales + first * sizeof(float)); });
      __syncwarp();
      if (cute::elect_one_sync()) control.stage_free[part.index][stage.index].arrive();
      exponents += 8 * sizeof(uint2), scales += T::kScales * sizeof(float);
    }
  }

  const Arguments& args_;
  const MathWarp<T>& warp_;
};

}  // namespace fp8blk::sm90::mxfp4::decode
