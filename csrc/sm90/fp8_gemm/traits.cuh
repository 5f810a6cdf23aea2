// A variant's figures as constants that device code can use.
#pragma once

#include "common/static_for.cuh"
#include "sm90/fp8_gemm/plan/variants.h"

namespace fp8blk::sm90::fp8 {

template <int kIndex>
struct Traits {
  static constexpr Variant kVariant = kVariants[kIndex];
  static constexpr int kTokens = kVariant.tokens;
  static constexpr int kWeights = kVariant.weights;
  static constexpr int kSlabWeights = kVariant.slab_weights();
  static constexpr bool kSwapAB = kVariant.swap_ab();
  static constexpr bool kQuantizes = kVariant.quantizes();
  static constexpr bool kMTail = kVariant.has_m_tail();
  static constexpr bool kSwiglu = kVariant.swiglu();
  static constexpr bool kPaired = kVariant.paired();
  static constexpr bool kMayStream = kVariant.may_stream();
  static constexpr bool kHalves = kVariant.weight_halves() > 1;
  static constexpr int kParts = kVariant.parts;
  static constexpr int kBuffers = kVariant.buffers;

  static constexpr int kMathGroups = kVariant.math_groups;
  static constexpr int kMathWarps = 4 * kMathGroups;
  static constexpr int kQuantizerWarps = kQuantizes ? 4 : 0;
  static constexpr int kThreads = kVariant.threads();
  static constexpr int kMathRegisters = kVariant.math_registers;
  static constexpr int kFeedRegisters = kVariant.feed_registers;
  static constexpr int kQuantizerRegisters = kVariant.quantizer_registers;
  static constexpr int kLaunchRegisters = kVariant.launch_registers();

  static constexpr int kMmaColumns = kVariant.mma_columns();
  static constexpr int kSlabs =
      kTokens * kSlabWeights / (kSlabRows * kMmaColumns) / kMathGroups;  // for each warpgroup
  static constexpr int kFragments = kMmaColumns / 8;                     // in a warp's share of a slab

  static constexpr int kWeightsPerScale = kVariant.weights_per_scale();
  static constexpr int kWeightScales = kVariant.weight_scales();
  static constexpr int kWeightScaleSlots = kVariant.weight_scale_slots();
  static constexpr int kChunkBlocks = kVariant.chunk_blocks();
  static constexpr int kTokenScalePitch = kVariant.token_scale_pitch();
  static constexpr int kChunkFloats = kVariant.chunk_floats();
  static constexpr int kCodeBytes = kVariant.code_bytes();
  // Within a stage. A pair's tokens may still be on their way out when a single tile is staged, so they lie
  // past it.
  static constexpr int kTokensAt = kPaired ? kVariant.staging_bytes() : 0;
  static constexpr int kWeightsAt = kPaired ? 0 : kVariant.token_bytes();
  static constexpr int kMTailAt = kWeightsAt + kWeights * kBlockK;
  static constexpr int kMTailScalesAt = kChunkBlocks * kWeightScaleSlots;  // from a chunk's weight scales

  static_assert(kSlabs * kSlabRows * kMathGroups * kMmaColumns == kTokens * kSlabWeights &&
                kMmaColumns % 16 == 0);
  static_assert(kCodeBytes % 1024 == 0);  // the swizzle's period
  static_assert(!kPaired || (kTokens == kSlabRows && kMathGroups == 2));
  static_assert(kParts == 1 || !(kMTail || kSwiglu || kPaired));
  static_assert(!kMTail || (kWeights >= kSlabRows && kWeightsPerScale % 16 == 0));
  static_assert(kLaunchRegisters % 8 == 0 && kLaunchRegisters * kVariant.threads() <= 65536);

  // A warp's first row on wgmma's 64-row side. Warpgroups take slabs in turn, so that a short tile
  // still spreads over them. Gate and up are two slabs of the same rows.
  static __device__ __forceinline__ int mma_row(int warp, int slab) {
    return (kSwiglu ? 0 : slab) * kMathGroups * kSlabRows + (kPaired ? warp & 3 : warp) * 16;
  }
  // A paired variant's warpgroups lie side by side instead.
  static __device__ __forceinline__ int half_of(int warp) { return kPaired ? warp >> 2 : 0; }
};

// The specialized kernels' tiles all start at a multiple of 4 rows.
template <class T>
struct SpecializedTraits : T {
  static constexpr int kTokenScalePitch = T::kTokens;
};

// A thread's share of the tile. In each fragment, lane l holds rows l / 4 and l / 4 + 8 of columns
// 2 (l % 4) and 2 (l % 4) + 1, row by row.
template <class T>
using Accumulator = float[T::kSlabs][T::kFragments * 4];

}  // namespace fp8blk::sm90::fp8
