// The math warps' loop over K. For each K block and slab, a warp upconverts its 16 weights into registers,
// multiplies them by the tokens in shared memory, and promotes. How depends on the slab's exponents:
//
//   exponents                            a weight's codes are relative to   promotion multiplies by
//   all near their weight's reference    the reference                      the token's scale
//   else, from that chunk on             the K block's largest              both scales
//   too far apart within a K block       nothing: a pass for each group     both scales, after each pass
//
// Slabs are the same in every variant, so a result's bits do not depend on the variant.
#pragma once

#include "sm90/mxfp4_gemm/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4 {

template <class T>
class Mainloop {
 public:
  __device__ __forceinline__ explicit Mainloop(int warp) : warpgroup_(warp / 4), row_(first_row<T>(warp)) {
    // The weights' rows have the 64-byte swizzle.
    const int lane = lane_index() % 4, swizzle = row_ / 2 % 4;
    weights_ = row_ * kWeightBlockBytes + (T::kFineGroups ? swizzle * 16 + lane * 4 : (lane ^ swizzle) * 16);
  }

  template <int kWidth>
  __device__ __forceinline__ void run(Sums<kWidth> (&sums)[T::kSlabs], const Item& item, const Phase& phase) {
    auto& shared = T::shared();
    const bool is_gathered = T::kGathers && phase.box_rows == 0;
    const uint8_t* references = references_of<T>(item);
    bool strays[T::kSlabs] = {};
#pragma unroll 1
    for (int blocks = uniform(item.blocks); blocks > 0; blocks -= kChunkBlocks, chunk_.advance(kChunkSlots)) {
      const auto for_each_block = [&](auto f) {
#pragma unroll 1
        for (int block = 0; block < min(blocks, kChunkBlocks); ++block, stage_.advance(T::kStages)) {
          stage_.wait_full(shared.stage_full);
          if (is_gathered) cutlass::arch::fence_view_async_shared();  // cp.async wrote the tokens
          f(shared.chunks[chunk_.index].exponents[block] + row_);
          held_ = stage_.index;
        }
      };
      chunk_.wait_full(shared.chunk_full);
      const uint32_t* flags = shared.chunks[chunk_.index].strays + warpgroup_ * T::kSlabs;
      if constexpr (T::kFineGroups) {
        for_each_block([&](const uint32_t* exponents) { multiply_fine_groups<kWidth>(sums[0], exponents); });
      } else if (!(strays[0] | strays[T::kSlabs - 1]) && uniform(flags[0] | flags[T::kSlabs - 1]) == 0) {
        for_each_block([&](const uint32_t* drops) { multiply<kWidth>(sums, drops); });
      } else {
#pragma unroll
        for (int slab = 0; slab < T::kSlabs; ++slab) {
          if (strays[slab] || uniform(flags[slab]) == 0) continue;
          apply_references<kWidth>(sums[slab], references, slab, phase.tokens.shift), strays[slab] = true;
        }
        for_each_block([&](const uint32_t* drops) {
          release_held_stage();
#pragma unroll
          for (int slab = 0; slab < T::kSlabs; ++slab)
            multiply_with_scales<kWidth>(sums[slab], drops, references, slab, strays[slab],
                                         phase.tokens.shift);
        });
      }
      warp_arrive(shared.chunk_free[chunk_.index]);
    }
    release_held_stage(), held_ = -1;
#pragma unroll
    for (int slab = 0; slab < T::kSlabs; ++slab) {
      if (!T::kFineGroups && !strays[slab])
        apply_references<kWidth>(sums[slab], references, slab, phase.tokens.shift);
    }
  }

 private:
  // An arrival can overtake loads (see warp_arrive_after). So a stage is freed in the next K block, by when
  // promotion has used the scales that came from it.
  __device__ __forceinline__ void release_held_stage() const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %1, 0; setp.ge.and.s32 p, %2, 0, p;"
        "  @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            cute::cast_smem_ptr_to_uint(T::shared().stage_free) + held_ * int{sizeof(Barrier)}),
        "r"(lane_index()), "r"(held_)
        : "memory");
  }

  template <int kWidth>
  __device__ __forceinline__ void apply_references(Sums<kWidth>& sums, const uint8_t* references, int slab,
                                                   int shift) const {
    const auto scale = [&](int i) {
      return scale_for_reference(references[row_ + slab * kSlabRows + 8 * i], shift);
    };
    const float scales[] = {scale(0), scale(1)};
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = __fmul_rn(sums[i], scales[i / 2 % 2]);
  }

  __device__ __forceinline__ const char* weights_at(int offset) const {
    return T::shared().stages[stage_.index].weights + offset;
  }

  __device__ __forceinline__ uint32_t tokens_of(int step) const {
    const uint32_t first = wgmma_address(T::shared().stages[0].tokens);
    return first + stage_.index * uint32_t{sizeof(typename T::Stage) / 16} + 2 * step;
  }

  template <int kWidth>
  __device__ __forceinline__ void start(Sums<kWidth>& partial, int slab, const Table (&tables)[2]) const {
    start_slab<kWidth>(partial, tables, tokens_of(0), [&](int i) {
      return weights_at(weights_ + (slab * kSlabRows + 8 * i) * kWeightBlockBytes);
    });
  }

  // The scales of the lane's tokens among the 16 from `first` on.
  __device__ __forceinline__ float4 token_scales(int first, int group = 0) const {
    return reinterpret_cast<const float4*>(T::shared().token_scales[stage_.index][group] +
                                           first)[lane_index() % 4];
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply(Sums<kWidth> (&sums)[T::kSlabs], const uint32_t* drops) const {
    // As far as registers allow, the slabs' wgmmas run together, and the tokens' scales are loaded once.
    constexpr int kSlabsAtOnce = kWidth <= 64 ? T::kSlabs : 1;
    constexpr int kSpareRegisters =
        T::kMathRegisters - (T::kSlabs + kSlabsAtOnce) * kWidth / 2 - 16 * kSlabsAtOnce - 24;
    constexpr int kHeld = clamped(kSpareRegisters / 4, 1, ceil_div(kWidth, 16));
    float4 held[kHeld];
#pragma unroll
    for (int first = 0; first < T::kSlabs; first += kSlabsAtOnce) {
      Sums<kWidth> partials[kSlabsAtOnce];
#pragma unroll
      for (int slab = first; slab < first + kSlabsAtOnce; ++slab) {
        const auto table = [&](int i) {
          return table_for(
              reinterpret_cast<const uint8_t*>(drops + slab * kSlabRows + 8 * i)[lane_index() % 4]);
        };
        start<kWidth>(partials[slab - first], slab, {table(0), table(1)});
      }
      if (first == 0) release_held_stage();
      if (first == 0 || kSpareRegisters < 4) {
#pragma unroll
        for (int i = 0; i < kHeld; ++i) held[i] = token_scales(16 * i);
      }
      cute::warpgroup_wait<0>();
#pragma unroll
      for (int i = 0; i < kSlabsAtOnce; ++i) {
        promote<kWidth>(
            sums[first + i], partials[i],
            [&](int token) { return token / 16 < kHeld ? held[token / 16 % kHeld] : token_scales(token); },
            [](int, float scale) { return scale; });
      }
    }
  }

  // For a slab that does not stray, the same bits as multiply().
  template <int kWidth>
  __device__ __forceinline__ void multiply_with_scales(Sums<kWidth>& sums, const uint32_t* drops,
                                                       const uint8_t* references, int slab, bool strays,
                                                       int shift) const {
    const auto exponents_of = [&](int i) {
      const int row = slab * kSlabRows + 8 * i;
      const uint32_t reference = references[row_ + row], word = drops_below(reference, drops[row]);
      return BlockExponents{word, strays ? largest_byte(word) : reference};
    };
    multiply_any_exponents<kWidth>(
        sums, warpgroup_, exponents_of, [&](uint32_t top) { return strays ? scale_for_top(top) : 1; },
        [&](Sums<kWidth>& partial, const Table(&tables)[2]) { start<kWidth>(partial, slab, tables); },
        [&](int first) { return unshifted(token_scales(first), strays ? shift : 0); });
  }

  // Each wgmma is promoted by itself, so the codes need no exponent folded in.
  template <int kWidth>
  __device__ __forceinline__ void multiply_fine_groups(Sums<kWidth>& sums, const uint32_t* exponents) const {
    constexpr int kStepsAtOnce = kWidth <= 32 ? kSteps : 2;
    const uint32_t words[] = {exponents[0], exponents[8]};
    release_held_stage();
#pragma unroll
    for (int first = 0; first < kSteps; first += kStepsAtOnce) {
      Sums<kWidth> partials[kStepsAtOnce];
      Operand operands[kStepsAtOnce];
#pragma unroll
      for (int j = 0; j < kStepsAtOnce; ++j) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const char* from = weights_at((weights_ ^ (first + j) * 16) + 8 * i * kWeightBlockBytes);
          upconvert(*reinterpret_cast<const uint32_t*>(from), table_for(kRaise), operands[j][i],
                    operands[j][2 + i]);
        }
        pin_operand(operands[j]), pin(partials[j]);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int j = 0; j < kStepsAtOnce; ++j)
        wgmma_from_registers<kWidth>(partials[j], operands[j], tokens_of(first + j), false);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
#pragma unroll
      for (int j = 0; j < kStepsAtOnce; ++j) {
        const auto scale = [&](int i) { return exponent_to_float(byte_of(words[i], first + j)); };
        promote_with_scales<kWidth>(sums, partials[j], {scale(0), scale(1)},
                                    [&](int token) { return token_scales(token, first + j); });
      }
    }
  }

  int warpgroup_;
  int row_, weights_;  // the thread's first weight in the tile, and the place of its codes in a stage
  Cursor stage_, chunk_;
  int held_ = -1;  // the stage that is yet to be freed
};

}  // namespace fp8blk::sm90::mxfp4
