// The token warp: fills each stage with the tokens' codes and scales. A stage's other rows keep stale bytes,
// which reach no stored result.
#pragma once

#include "common/global_memory.cuh"
#include "sm90/mxfp4_gemm/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4 {

__device__ __forceinline__ void wait_for_activations(const int* activated, int count) {
  wait_for_count(*activated, count);
  fence_for_tma_loads();
}

// Copies rows from where they lie, into the swizzle that TMA would give them. Eight lanes take a row.
template <class T>
class Gather {
 public:
  // `sources` has the row of each lane's tokens, which are 32 apart.
  __device__ __forceinline__ Gather(const View& codes, const uint32_t (&sources)[T::kTokens / 32])
      : codes_(codes.data) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t source = __shfl_sync(~0u, sources[i / 8], i % 8 * 4 + lane_index() / 8);
      offsets_[i] = source * uint32_t(codes.row_stride) + lane_index() % 8 * 16;
    }
  }

  __device__ __forceinline__ void copy(int block, int rows, const char* tokens) const {
    const char* from = codes_ + block * kBlockK;
    const int row = lane_index() / 8;
    const uint32_t to = cute::cast_smem_ptr_to_uint(tokens) + row * kBlockK + (lane_index() % 8 ^ row) * 16;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i > 0 && i % 2 == 0 && 4 * i >= rows) break;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((to ^ i % 2 * 64) + 4 * i * kBlockK),
                   "l"(from + offsets_[i])
                   : "memory");
    }
  }

 private:
  static constexpr int kCopies = T::kTokens / 4;

  const char* codes_;
  uint32_t offsets_[kCopies];
};

// `load_codes(block, tokens, full)` starts a stage's codes on their way.
template <class T, class F>
__device__ __forceinline__ void fill_stages(const Item& item, const Phase& phase,
                                            const uint32_t (&sources)[T::kTokens / 32], Cursor& stage,
                                            F load_codes) {
  constexpr int kLaneRows = T::kTokens / 32;
  auto& shared = T::shared();
  const View& scales = phase.tokens.scales;
  const int first = uniform(item.first_block), end = first + uniform(item.blocks);
  const int64_t step = scales.column_stride;
  const char* from[kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i)
    from[i] = scales.at(item.token_batch, sources[i], first * T::kTokenGroups);
#pragma unroll 1
  for (int block = first; block < end; ++block, stage.advance(T::kStages)) {
    const Barrier& full = shared.stage_full[stage.index];
    stage.wait_free(shared.stage_free);
    load_codes(block, shared.stages[stage.index].tokens, full);
#pragma unroll
    for (int group = 0; group < T::kTokenGroups; ++group) {
      const uint32_t to =
          cute::cast_smem_ptr_to_uint(shared.token_scales[stage.index][group] + scale_place(lane_index()));
#pragma unroll
      for (int i = 0; i < kLaneRows; from[i++] += step)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + i * 32 * 4), "l"(from[i])
                     : "memory");
    }
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(cute::cast_smem_ptr_to_uint(&full))
        : "memory");
  }
}

template <class T>
__device__ __forceinline__ void load_tokens(const Arguments& args) {
  wait_for_previous_kernel();
  Cursor stage;
  int activated_group = -1;
  for_each_item<T>(args, [&](const Item& item, const Phase& phase) {
    const int rows = uniform(item.rows), first_row = uniform(item.row), batch = uniform(item.token_batch);
    uint32_t sources[T::kTokens / 32];
#pragma unroll
    for (int i = 0; i < T::kTokens / 32; ++i) sources[i] = first_row + min(32 * i + lane_index(), rows - 1);
    if (T::kGathers && phase.box_rows == 0) {
#pragma unroll
      for (uint32_t& source : sources) source = args.by_top_k.divide(__ldcg(args.agenda.slots + source));
      const Gather<T> gather(phase.tokens.codes, sources);
      return fill_stages<T>(item, phase, sources, stage, [&](int block, char* tokens, const Barrier&) {
        gather.copy(block, rows, tokens);
      });
    }
    if (T::kServesExperts && item.phase == kSecond && item.slot_group != activated_group) {
      activated_group = item.slot_group;
      wait_for_activations(args.agenda.activated + activated_group, args.phases[kFirst].tiles);
    }
    __syncwarp();
    const int box_rows = phase.box_rows, bytes = round_up(rows, box_rows) * kBlockK;
    fill_stages<T>(item, phase, sources, stage, [&](int block, char* tokens, const Barrier& full) {
      if (cute::elect_one_sync()) {
        full.expect_transaction(bytes);
#pragma unroll 1
        for (int row = 0; row < rows; row += box_rows)
          load_box(phase.token_map, full, kKeepInL2, tokens + row * kBlockK, block * kBlockK, first_row + row,
                   batch);
      }
      __syncwarp();
    });
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace fp8blk::sm90::mxfp4
