// The quantizer warps of a paired variant. The two CTAs of a cluster have the same tokens; each quantizes
// half of them, into its own stage and the other's. Codes never reach global memory, which is what a narrow
// weight gains from.
//
// A warp serves one stage, a lane to a row. TMA brings the values into the warp's buffer; once they are in
// registers the next may come. The codes are made when the stage is free in both CTAs.
#pragma once

#include "sm90/fp8_gemm/first_loads.cuh"
#include "sm90/fp8_gemm/row_group.cuh"

namespace fp8blk::sm90::fp8 {

constexpr int kHalfBytes = 32 * 128;  // half a stage's codes, or a box of values

// Copies into the same place in the CTA `rank`, and counts the bytes on its copy of `barrier`.
__device__ __forceinline__ void copy_to_peer(const void* own, int bytes, const Barrier& barrier, int rank) {
  const uint32_t from = cute::cast_smem_ptr_to_uint(own);
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          cute::set_block_rank(from, rank)),
      "r"(from), "r"(bytes), "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(&barrier), rank))
      : "memory");
}

// Turns this lane's values into codes, and gives their scale. `refill` may overwrite the values, and
// `wait_for_room` comes before any code is written.
template <Element kElement, class Refill, class Wait>
__device__ __forceinline__ float quantize_row(const GemmParams& params, char* values, char* codes,
                                              Refill refill, Wait wait_for_room) {
  if (params.a_scales.data == nullptr) {
    const RowGroup<kElement> group(values, kHalfBytes, params.scale_format);
    refill(), wait_for_room();
#pragma unroll
    for (int i = 0; i < kStripsInGroup; ++i) own_chunk(codes, i) = group.codes(i);
    return group.scale();
  }
  const float scale = load_float(params.a_scales.data, params.a_scales.element);
  const auto encode_strip_with = [&](auto encoder, int i) {
    Strip strip;
    own_strip<kElement>(values, kHalfBytes, i).to_floats(strip);
    own_chunk(codes, i) = encoder(strip, scale);
  };
  wait_for_room();
  if (__builtin_expect(is_ordinary(scale), 1)) {
#pragma unroll 4
    for (int i = 0; i < kStripsInGroup; ++i) encode_strip_with(encode_saturating, i);
  } else {
#pragma unroll 1
    for (int i = 0; i < kStripsInGroup; ++i) encode_strip_with(encode_by_dividing, i);
  }
  refill();
  return scale;
}

template <class T>
__device__ __forceinline__ void quantize_for_pair(const Arguments& args, const TensorMaps& maps,
                                                  const ClusterRole& role, int stage) {
  static_assert(shared_layout(T::kVariant, T::kQuantizerWarps + 1, 1, true).total > kWholeSmBytes,
                "every stage needs a warp");
  const Shared<T> shared{args.layout};
  Control& control = control_block();
  char* values = stages() + args.layout.values + stage * 2 * kHalfBytes;
  char* codes = shared.tokens(stage) + role.rank * kHalfBytes;
  float* scales = shared.made_scales(stage) + role.rank * 32;
  Barrier &arrived = control.tokens_full[stage], &full = control.stage_full[stage];
  meet_cta<T>(args), meet_cluster(args);
  wait_for_previous_kernel();

  int block = stage;
  uint32_t phase = 0;
  for_each_tile(control, [&](const Tile& tile, Cursor) {
    if (stage >= args.plan.stages) return;
    const int blocks = role.blocks.end, step = args.plan.stages;
    const auto load = [&](int next) {
      __syncwarp();
      if (next >= blocks || !cute::elect_one_sync()) return;
      const Box box = token_box(args, maps, tile.row + role.rank * 32);
      arrived.arrive_and_expect_tx(box.bytes);
#pragma unroll 1  // or ptxas would put these loads off until the codes are made
      for (int half = 0; half < 2; ++half)
        load_box(*box.map, arrived, kKeepInL2, values + half * kHalfBytes, (2 * next + half) * kBlockK / 2,
                 box.row);
    };
    const auto refill = [&] {
      cutlass::arch::fence_view_async_shared();  // orders the loads of the values before TMA's writes
      load(block + step), __syncwarp();
    };
    const auto wait_for_room = [&] { wait(control.stage_free[stage], phase ^ 1); };
    load(block);
#pragma unroll 1
    for (; block < blocks; block += step, phase ^= 1) {
      wait(arrived, phase);
      scales[lane_index()] =
          args.params.a.element == Element::kBFloat16
              ? quantize_row<Element::kBFloat16>(args.params, values, codes, refill, wait_for_room)
              : quantize_row<Element::kFloat16>(args.params, values, codes, refill, wait_for_room);
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
      if (cute::elect_one_sync()) {
        copy_to_peer(codes, kHalfBytes, full, role.rank ^ 1);
        copy_to_peer(scales, 32 * sizeof(float), full, role.rank ^ 1);
        full.arrive_and_expect_tx(kHalfBytes + 32 * sizeof(float));
      }
    }
    block -= blocks;
  });
}

}  // namespace fp8blk::sm90::fp8
