// A warpgroup's slab in its part of K. Usually each weight's exponents there all lie near their largest. The
// sums are then kept relative to that one, and promotion multiplies by the token's scale alone.
#pragma once

#include "sm90/mxfp4_gemm/decode/load_exponents.cuh"

namespace fp8blk::sm90::mxfp4::decode {

template <class T>
class Mainloop {
  static constexpr int kWidth = T::kTokens;

 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, const Part<T>& part, int warp, int band)
      : args_(args), part_(part), warp_(warp), band_(band) {}

  __device__ __forceinline__ void run(Sums<kWidth>& sums, const uint32_t (&tops)[2], bool strays) const {
    const int shift = args_.shifts_scales ? kScaleShift : 0;
    if (__builtin_expect(strays, 0)) {
      return for_each_block([&](const uint2* exponents, auto start, auto scales_at) {
        const auto exponents_of = [&](int i) {
          const uint32_t word = i == 0 ? exponents->x : exponents->y;
          return BlockExponents{word, largest_byte(word)};
        };
        multiply_any_exponents<kWidth>(sums, warp_ / 4, exponents_of, scale_for_top, start,
                                       [&](int first) { return unshifted(scales_at(first), shift); });
      });
    }
    for_each_block([&](const uint2* exponents, auto start, auto scales_at) {
      const auto table = [&](int i) {
        return table_for(tops[i] - reinterpret_cast<const uint8_t*>(exponents)[4 * i + lane_index() % 4]);
      };
      Sums<kWidth> partial;
      start(partial, {table(0), table(1)});
      constexpr int kHeld = least(ceil_div(kWidth, 16), (T::kMathRegisters - kWidth - 28) / 4 > 4 ? 4 : 1);
      float4 held[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) held[i] = scales_at(16 * i);
      cute::warpgroup_wait<0>();
      promote<kWidth>(
          sums, partial,
          [&](int token) { return token / 16 < kHeld ? held[token / 16 % kHeld] : scales_at(token); },
          [](int, float scale) { return scale; });
    });
    const float scales[] = {scale_for_reference(tops[0], shift), scale_for_reference(tops[1], shift)};
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = __fmul_rn(sums[i], scales[i / 2 % 2]);
  }

 private:
  template <class F>
  __device__ __forceinline__ void for_each_block(F multiply) const {
    const Control& control = control_block();
    const uint2* exponents = quad_exponents(args_, warp_);
    const uint32_t first_tokens = (cute::cast_smem_ptr_to_uint(part_.tokens) & 0x3FFFF) / 16;
    // The shuffles keep ptxas from spilling the count, and from working the place out again in each block.
    const int blocks = uniform(part_.blocks);
    const int group = __shfl_xor_sync(
        ~0u, (band_ * kWarpRows + own_weight(0)) * kWeightBlockBytes + (lane_index() % 4 ^ 1) * 16, 1);
    Cursor stage;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, stage.advance(args_.stages)) {
      const char* weights = part_.weights + stage.index * part_.weight_bytes;
      const uint32_t tokens = first_tokens + stage.index * (kWidth * kBlockK / 16);
      stage.wait_full(control.stage_full[part_.index]);
      multiply(
          exponents + 8 * block,
          [&](Sums<kWidth>& partial, const Table(&tables)[2]) {
            start_slab<kWidth>(partial, tables, tokens,
                               [&](int i) { return weights + (group ^ i * kWeightBlockBytes); });
          },
          [&](int first) {
            return reinterpret_cast<const float4*>(part_.scales + block * T::kScales +
                                                   first)[lane_index() % 4];
          });
      warp_arrive(control.stage_free[part_.index][stage.index]);
    }
  }

  const Arguments& args_;
  const Part<T>& part_;
  int warp_, band_;
};

}  // namespace fp8blk::sm90::mxfp4::decode
