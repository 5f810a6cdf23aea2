// Takes a tile's sums into shared memory, where they are transposed, and from there to global memory.
#pragma once

#include "sm90/mxfp4_gemm/prefill_moe/mainloop.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

template <int kTokens, Element kElement>
__device__ __forceinline__ void stage_slab(Stage& stage, const TileSums& sums, float2 scales, int width) {
  const int lane = recomputed_from(lane_index()), piece = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
  auto* to =
      reinterpret_cast<cute::uint128_t*>(stage.rows()) + (lane / 16 * 8 + lane % 8) * 8 + (piece ^ lane % 8);
#pragma unroll
  for (int first = 0; first < kTokens; first += kRowMultiple) {
    if (first % 48 == 0 && first >= width) break;  // fewer branches let the conversions overlap
    const auto pair = [&](int i, float scale) {
      const float low = sums[first / 2 + i], high = sums[first / 2 + i + 1];
      if constexpr (kElement == Element::kFloat16)
        return pack_pair(__fmul_rn(low, scale), __fmul_rn(high, scale), kElement);
      // The scale is a power of two, and bf16 has the range of the sums.
      uint32_t both = pack_pair(low, high, kElement);
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(both) : "r"(permute(__float_as_uint(scale), 0, 0x3232)));
      return both;
    };
    asm volatile(
        "{ .reg .pred p; setp.lt.s32 p, %5, %6;"
        "  @p stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(
            cute::cast_smem_ptr_to_uint(to) + first * kBlockK),
        "r"(pair(0, scales.x)), "r"(pair(2, scales.y)), "r"(pair(4, scales.x)), "r"(pair(6, scales.y)),
        "r"(first), "r"(width)
        : "memory");
  }
}

// The storing warp. It stores a tile of the second product, or counts one of the first as stored, and frees
// its two stages.
__device__ __forceinline__ void finish_tiles(const Arguments& args) {
  Cursor staged, cursor;
  for_each_tile(args, [&](const Item& item, const Phase& phase, int tile) {
    const int first_row = uniform(item.row), rows = round_up(uniform<int>(item.rows), kShortBox);
    const int row_tile = uniform(item.row_tile);
    skip_stages(args, cursor, phase.blocks);
    const int indices[] = {cursor.index, cursor.index + 1 == args.stages ? 0 : cursor.index + 1};
    cursor.index += 2;
    staged.wait_full(shared().staged), staged.advance(kStagedSlots);
    if (cute::elect_one_sync()) {
      const auto release = [&](int slab) {
#pragma unroll
        for (int rank = 0; rank < 2; ++rank)
          arrive_many(address_in(rank, &shared().stage_free[indices[slab]]), kMathWarps);
      };
      if (row_tile >= 0) {
        release(0), release(1);
        asm volatile(
            "red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&args.agenda.row_tiles[row_tile].activated)
            : "memory");
      } else {
#pragma unroll
        for (int slab = 0; slab < 2; ++slab) {
#pragma unroll 1
          for (int row = 0; row < rows;) {
            const bool is_long = rows - row >= kLongBox;
            cute::SM90_TMA_STORE_3D::copy(is_long ? &args.long_out_map : &args.short_out_map,
                                          stage_at(args, indices[slab]).rows() + row * kBlockK,
                                          tile * kWeights + slab * kSlabRows, first_row + row, 0);
            row += is_long ? kLongBox : kShortBox;
          }
          cute::tma_store_arrive();
        }
        cute::tma_store_wait<1>(), release(0);
        cute::tma_store_wait<0>(), release(1);
      }
    }
    __syncwarp();
  });
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
