// The warps that feed the math warps: with codes and tokens, with scales, and by quantizing tokens.
#pragma once

#include "common/global_memory.cuh"
#include "sm90/mxfp8_gemm/shared_memory.cuh"
#include "sm90/mxfp8_gemm/stream.cuh"
#include "sm90/mxfp8_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp8 {

// One thread calls. When two CTAs need the same rows, each fetches half of them for both.
template <class T>
__device__ __forceinline__ void load_stages(const Arguments& args, const Role& role) {
  using Hint = cute::TMA::CacheHintSm90;
  const Plan& plan = args.plan;
  const bool shared_tokens = plan.cluster_columns > 1, shared_weights = plan.cluster_rows > 1;
  const int token_share = shared_tokens ? role.tile_rank * (T::kTokens / 2) : 0;
  const int weight_share = shared_weights ? role.tile_rank * (T::kWeights / 2) : 0;
  const Hint weight_hint = plan.stream_weights ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  const int first_k = role.first_block * (kBlockK / T::kStageK),
            end_k = role.end_block * (kBlockK / T::kStageK);

  const bool streams = T::kCanStream && plan.streams;
  StreamReader reader;
  Cursor stage;
  for_each_unit(args, [&](unsigned unit) {
    const Tile tile = args.scheduler.locate_dense(unit, role.tile_rank);
    if (streams) reader.start_tile(args, tile);
    if (unit < plan.clusters) {
      // The previous kernel may still write the weights: using them would be a race, moving them is not.
      const int blocks =
          tile.row == 0 && !T::kWeightPass ? min(plan.prefetch_blocks, role.end_block - role.first_block) : 0;
#pragma unroll 1
      for (int k = first_k; k < first_k + blocks * (kBlockK / T::kStageK); ++k) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&args.w_map, k * T::kStageK, tile.column + weight_share,
                                               tile.batch);
      }
      wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int k = first_k; k < end_k; ++k, stage.advance(plan.stages)) {
      Barrier& landed = (T::kQuantizes ? barriers().landed : barriers().stage_full)[stage.index];
      const auto load = [&](const CUtensorMap& map, bool shared, Hint hint, int offset, int column, int row) {
        auto* barrier = reinterpret_cast<uint64_t*>(&landed);
        char* to = first_stage() + stage.index * T::kStageBytes + offset;
        if (T::kTokens >= 64 && shared) {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, 0b11, uint64_t(hint), to, column, row,
                                                 tile.batch);
        } else {
          cute::SM90_TMA_LOAD_3D::copy(&map, barrier, uint64_t(hint), to, column, row, tile.batch);
        }
      };
      if (streams) reader.await(args, k * T::kStageK);
      stage.wait_free(barriers().stage_free);
      load(args.w_map, shared_weights, weight_hint, T::kTokenBytes + weight_share * T::kWeightRowBytes,
           k * T::kStageK, tile.column + weight_share);
#pragma unroll
      for (int step = 0; step < T::kStageSteps; ++step) {
        load(args.token_map, shared_tokens, Hint::EVICT_NORMAL,
             step * T::kBoxBytes + token_share * kStepK * 2, k * T::kStageK + step * kStepK,
             tile.row + token_share);
      }
      landed.arrive_and_expect_tx(args.stage_bytes);
    }
  });

  // The peer arrives on this CTA's barriers, so it must outlive the last arrivals.
  if (shared_tokens || shared_weights) {
#pragma unroll 1
    for (int i = 0; i < plan.stages; ++i, stage.advance(plan.stages)) stage.wait_free(barriers().stage_free);
  }
}

// A chunk is four words for each weight row; the bytes past its last group, spare ones too, become 0. The
// scale warps take turns at 8 rows each.
template <class T>
__device__ __forceinline__ void load_scales(const Arguments& args, const Role& role, int warp) {
  const View& scales = args.params.w_scales;
  const GemmShape& shape = args.params.shape;
  const int lane = lane_index(), groups = (shape.k - 1) / kGroup + 1;
  const uint32_t chunks = address_of(first_stage() + args.layout.scales) + lane * 4;

  Cursor slot;
  for_each_unit(args, [&](unsigned unit) {
    const Tile tile = args.scheduler.locate_dense(unit, role.tile_rank);
    const auto for_each_word = [&](int block, auto f) {
      const char* words = scales.row(tile.batch, 0) + scales.scale_offset(4 * block);
#pragma unroll 3
      for (int top = 8 * warp; top < T::kWeights; top += 8 * scale_warps<T>(args)) {
        const uint32_t row = args.block_n.divide(min(tile.column + top + lane / kChunkBlocks, shape.n - 1));
        f(top, words + uint64_t{row} * uint32_t(scales.row_stride));
      }
    };
    if (unit < args.plan.clusters) {
      for_each_word(role.first_block + (role.end_block - 1 - role.first_block) * (lane % 4) / 3,
                    [](int, const char* word) { prefetch_to_l2(word); });
      wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int first = role.first_block; first < role.end_block; first += kChunkBlocks) {
      const int block = min(first + lane % kChunkBlocks, role.end_block - 1);
      slot.wait_free(barriers().chunk_free);
      for_each_word(block, [&](int top, const char* word) {
        const uint32_t to = chunks + slot.index * T::kChunkBytes + top * kChunkBlocks * 4;
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(word),
                     "r"(min(groups - 4 * block, 4))
                     : "memory");
      });
      const uint32_t full = address_of(&barriers().chunk_full[slot.index]);
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full) : "memory");
      slot.advance(T::kScaleSlots);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warpgroup calls. It turns the bf16 tokens that TMA brought into upconverted ones, in place.
template <class T>
__device__ __forceinline__ void quantize_stages(const Arguments& args, const Role& role) {
  constexpr int kRowStrips = kStepK / kStrip, kPassRows = 128 / kRowStrips;
  constexpr int kPasses = T::kTokens * T::kStageSteps / kPassRows;  // over the rows of all the stage's boxes
  static_assert(kPasses * kPassRows == T::kTokens * T::kStageSteps);
  const unsigned row = threadIdx.x % 128 / kRowStrips, strip = threadIdx.x % kRowStrips;
  // The 128-byte swizzle.
  const int first_half = row * 128 + (2 * strip ^ row % 8) * 16, second_half = first_half ^ 16;
  const int stages = (role.end_block - role.first_block) * (kBlockK / T::kStageK);

  Cursor stage;
  for_each_unit(args, [&](unsigned) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, stage.advance(args.plan.stages)) {
      const auto half = [&](int pass, int offset) -> uint4& {
        return *reinterpret_cast<uint4*>(first_stage() + stage.index * T::kStageBytes +
                                         pass * kPassRows * 128 + offset);
      };
      RawStrip<Element::kBFloat16> raw[kPasses];
      stage.wait_full(barriers().landed);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint4 a = half(pass, first_half), b = half(pass, second_half);
        raw[pass] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const Bf16Strip upconverted = quantize_and_upconvert(raw[pass]);
        half(pass, first_half) = upconverted.even, half(pass, second_half) = upconverted.odd;
      }
      cutlass::arch::fence_view_async_shared();
      warp_arrive(barriers().stage_full[stage.index]);
    }
  });
}

}  // namespace fp8blk::sm90::mxfp8
