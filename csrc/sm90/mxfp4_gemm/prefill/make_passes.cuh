// The upconverting warps. For each K block they write a pass: the tile's weights as e4m3 under one scale, and
// that scale times each token's. If the block's exponents lie too far apart for one scale, it gets as many
// passes as it needs, each with zeros for the groups that are in another.
#pragma once

#include "sm90/mxfp4_gemm/prefill/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::prefill {

template <class T>
class PassMaker {
  static constexpr int kRows = 4;  // in each of which a thread has the group lane % 4

 public:
  __device__ __forceinline__ PassMaker() {
    const int row = lane_index() / 4, group = lane_index() % 4;
    from_ = first_weight_of(thread() / 4) * 4 + group;
    to_ = (thread() / 32 * 32 + row) * kBlockK + (2 * group ^ row) * 16;
  }

  __device__ __forceinline__ void run(const Arguments& args, const Item& item) {
    // The thread makes the factors of two rows, one in each of a math warpgroup's slabs.
    first_token_ = uint32_t(item.row) % kScaleRun + thread() / 16 * 16 + thread() % 2 * 8 + thread() / 2 % 8;
    auto& shared = T::shared();
#pragma unroll 1
    for (int blocks = args.blocks; blocks > 0; --blocks) {
      codes_.wait_full(shared.codes_full);
      const Top top = shared.records[codes_.index].top;
      const Groups groups = load_groups();
      if (__builtin_expect(top.exponent == kScattered, 0)) {
        make_scattered_passes();
      } else {
        const uint32_t drops = drops_below(top.exponent, groups.exponents);
        make_pass(groups, top.scale, true, [&](int i) { return table_for(byte_of(drops, i)); });
      }
      warp_arrive(shared.codes_free[codes_.index]);
      codes_.advance(T::kCodeStages), tokens_.advance(T::kTokenStages);
    }
  }

 private:
  struct Groups {
    uint4 codes[kRows];
    uint32_t exponents;
  };

  static __device__ __forceinline__ int thread() { return threadIdx.x % 128; }

  __device__ __forceinline__ Groups load_groups() const {
    Groups groups;
    groups.exponents = T::shared().records[codes_.index].words[thread()];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      groups.codes[i] = reinterpret_cast<const uint4*>(T::shared().codes[codes_.index])[from_ + 8 * i];
    return groups;
  }

  // Beside wgmma each trip to shared memory is slow. So all is upconverted before the first store, and no
  // instruction waits for a store to give up its registers. The wait for the tokens is here, so that the math
  // warps have only one.
  template <class F>
  __device__ __forceinline__ void make_pass(const Groups& groups, float scale, bool ends_block, F table_of) {
    auto& shared = T::shared();
    uint32_t words[kRows][8];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Table table = table_of(i);
      const uint32_t codes[] = {groups.codes[i].x, groups.codes[i].y, groups.codes[i].z, groups.codes[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) upconvert(codes[j], table, words[i][2 * j], words[i][2 * j + 1]);
#pragma unroll
      for (uint32_t& word : words[i]) word = recomputed_from(word);
    }
    tokens_.wait_full(shared.tokens_full);
    const float* token_scales = shared.token_scales[tokens_.index] + first_token_;
    const float2 scales{token_scales[0], token_scales[2 * kSlabRows]};
    pass_.wait_free(shared.pass_free);
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const uint32_t* four = words[i / 2] + i % 2 * 4;
      *reinterpret_cast<uint4*>(shared.upconverted[pass_.index] + (to_ ^ i % 2 * 16) +
                                i / 2 * 8 * kBlockK) = {four[0], four[1], four[2], four[3]};
    }
    reinterpret_cast<float2*>(shared.factors[pass_.index])[thread()] = {__fmul_rn(scale, scales.x),
                                                                        __fmul_rn(scale, scales.y)};
    shared.ends_block[pass_.index] = ends_block;
    cutlass::arch::fence_view_async_shared();
    warp_arrive(shared.pass_full[pass_.index]);
    pass_.advance(T::kPassSlots);
  }

  // The largest exponent under `limit`, or -1. A group of zeros needs no pass, whatever its exponent.
  __device__ __forceinline__ int largest_below(int limit) const {
    const auto meet = [] { asm volatile("bar.sync 1, 128;" ::: "memory"); };
    const Groups groups = load_groups();
    int largest = -1;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int exponent = byte_of(groups.exponents, i);
      if (exponent < limit && !holds_zeros(groups.codes[i])) largest = max(largest, exponent);
    }
    int* in_warp = T::shared().largest_in_warp;
    in_warp[thread() / 32] = __reduce_max_sync(~0u, largest);
    meet();
    largest = max(max(in_warp[0], in_warp[1]), max(in_warp[2], in_warp[3]));
    meet();
    return uniform(largest);
  }

  __device__ __forceinline__ void make_scattered_passes() {
    int top = max(largest_below(255), 0);
#pragma unroll 1
    while (top >= 0) {
      const int next = largest_below(top - kMostDrop);
      const Groups groups = load_groups();  // again, since registers are scarce
      make_pass(groups, scale_for_top(top), next < 0,
                [&](int i) { return table_for_any(top, byte_of(groups.exponents, i)); });
      top = next;
    }
  }

  int from_;  // the thread's first group in a K block of the tile
  int to_;
  int first_token_;
  Cursor codes_, tokens_, pass_;
};

}  // namespace fp8blk::sm90::mxfp4::prefill
