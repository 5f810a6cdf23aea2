// The kernel's buffers and the barriers that guard them (see kernel.cuh), and a CTA's share of the work.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "common/launch.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/mxfp8_gemm/arguments.h"

namespace fp8blk::sm90::mxfp8 {

// A variant as constants, which device code can use.
template <int kIndex>
struct Traits {
  static constexpr Variant kVariant = kVariants[kIndex];
  static constexpr int kTokens = kVariant.tokens(), kWeights = kVariant.weights();
  static constexpr int kFragments = kVariant.columns / 8;
  static constexpr bool kLoadsAhead = kVariant.loads_ahead;
  static constexpr bool kWeightPass = kVariant.has_weight_pass();
  static constexpr int kMathWarps = 4 * kVariant.math_groups;
  static constexpr int kLaunchRegisters = kVariant.launch_registers();
  static constexpr int kMathRegisters = kVariant.math_registers;
  static constexpr int kQuantizerRegisters = kVariant.quantizer_registers;
  static constexpr bool kQuantizes = kVariant.form == Form::kQuantizing, kCanSplit = kVariant.can_split();
  static constexpr bool kCanStream = kVariant.can_stream();
  static constexpr int kFeedRegisters = kVariant.feed_registers();
  static constexpr bool kStagesOutput = kVariant.stages_output();
  static constexpr int kStageK = kVariant.stage_k(), kStageSteps = kStageK / kStepK;
  static constexpr int kBoxBytes = kTokens * kStepK * 2;  // a stage is its boxes of tokens, then its weights
  static constexpr int kTokenBytes = kVariant.token_bytes(), kStageBytes = kVariant.stage_bytes();
  static constexpr int kWeightRowBytes = kStageK * kVariant.weight_bytes();
  static constexpr int kScaleSlots = kVariant.scale_slots(), kChunkBytes = kVariant.chunk_bytes();

  static_assert(kVariant.columns % 16 == 0 && kFragments <= 32 &&
                kLaunchRegisters * kVariant.threads() <= 65536);
};

struct Barriers {
  Barrier landed[kMostStages], stage_full[kMostStages], stage_free[kMostStages];
  Barrier chunk_full[kMostScaleSlots], chunk_free[kMostScaleSlots];
  Barrier inbox_full;
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

__device__ __forceinline__ Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_bytes); }
__device__ __forceinline__ char* first_stage() { return shared_bytes + kBarrierBytes; }
__device__ __forceinline__ uint32_t address_of(const void* shared) {
  return cute::cast_smem_ptr_to_uint(shared);
}

// This CTA's place in its cluster, which shares either a tile's K or an operand, never both.
struct Role {
  int split_rank, tile_rank;
  int first_block, end_block;

  __device__ __forceinline__ explicit Role(const Arguments& args) {
    const int rank = cute::block_rank_in_cluster();
    split_rank = args.plan.splits > 1 ? rank : 0;
    tile_rank = rank - split_rank;
    first_block = args.split_points[split_rank], end_block = args.split_points[split_rank + 1];
  }
};

// The others of the feeding warpgroup stream tokens.
template <class T>
__device__ __forceinline__ int scale_warps(const Arguments& args) {
  return kScaleWarps - (T::kCanStream && args.plan.streams ? kStreamWarps : 0);
}

// Every warp works out the CTA's tiles for itself.
template <class F>
__device__ __forceinline__ void for_each_unit(const Arguments& args, F f) {
#pragma unroll 1
  for (unsigned unit = cute::cluster_id_in_grid().x; unit < args.units; unit += args.plan.clusters) f(unit);
}

}  // namespace fp8blk::sm90::mxfp8
