// The gathering warps, which bring the first product's tokens from where they lie. Eight lanes copy a row's K
// block, and always take rows with the same swizzle.
#pragma once

#include "sm90/mxfp4_gemm/prefill_moe/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

__device__ __forceinline__ void gather_tile(const Arguments& args, const Item& item, Cursor cursor) {
  static_assert(kGatheringWarps == 2);
  constexpr int kCopies = most_tile_rows(/*gathers=*/true) / 8, kUnrolled = 4;
  const int first_row = threadIdx.x / 8 % 8, piece = threadIdx.x % 8;
  const int rows = uniform<int>(item.rows);
  const char* from[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const uint32_t token = args.row_tokens[item.row + min(first_row + 8 * i, rows - 1)];
    from[i] = args.up.tokens.codes + piece * 16 + uint64_t{token} * uint32_t(args.up.blocks * kBlockK);
  }
  // These warps skip the other stages. So they must not look at a barrier before the loading warp gets there.
  meet_feeding_warps();
#pragma unroll 1
  for (int blocks = args.up.blocks; blocks > 0; blocks -= kUnrolled) {
#pragma unroll
    for (int block = 0; block < kUnrolled; ++block, cursor.advance(args.stages)) {
      if (block == blocks) return;
      const uint32_t to = cute::cast_smem_ptr_to_uint(stage_at(args, cursor.index).rows()) +
                          first_row * kBlockK + (piece ^ first_row) * 16;
      cursor.wait_free(shared().stage_free);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (first_row + 8 * i < rows) {
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + i * 8 * kBlockK),
                       "l"(from[i] + block * kBlockK)
                       : "memory");
        }
      }
      const Barrier& full = shared().stage_full[cursor.index];
      // Holds the phase open until the lane's copies have landed.
      asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(cute::cast_smem_ptr_to_uint(&full))
                   : "memory");
      warp_arrive(full);
    }
#pragma unroll
    for (const char*& own : from) {
      own += kUnrolled * kBlockK;
      asm volatile("" : "+l"(own));  // or each address would be summed anew for each copy
    }
  }
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
