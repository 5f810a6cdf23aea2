// Summing a tile whose K is split over a cluster. The tile's fragments are dealt out to its CTAs. Each CTA
// writes its partial sums from its registers into their owners' inboxes, then adds up its own inbox in the
// order of K, and stores the result.
#pragma once

#include "gemm/sm90/epilogue.cuh"

namespace fp8blk::sm90 {

// Writes into the CTA `rank`, and counts the bytes on its copy of `barrier`.
__device__ __forceinline__ void send(const float* four, const float4* to, const Barrier& barrier, int rank) {
  const auto remote = [&](const void* own) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), rank);
  };
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          remote(to)),
      "r"(remote(&barrier)), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
      : "memory");
}

// Numbers a tile's fragments so that those of its first tokens come first. A strip is 16 of wgmma's rows.
template <class T>
struct Fragments {
  static constexpr unsigned kStrips = T::kSlabs * T::kMathWarps, kInStrip = T::kFragments;

  static __device__ __forceinline__ unsigned index(int strip, int place) {
    return T::kSwapped ? place * kStrips + strip : strip * kInStrip + place;
  }
  static __device__ __forceinline__ int strip(unsigned i) { return T::kSwapped ? i % kStrips : i / kInStrip; }
  static __device__ __forceinline__ int place(unsigned i) { return T::kSwapped ? i / kStrips : i % kInStrip; }
  static __device__ __forceinline__ unsigned with_tokens(unsigned tokens) {
    return T::kSwapped ? ceil_div(tokens, 8u) * kStrips : ceil_div(tokens, 16u) * kInStrip;
  }
};

template <class T>
__device__ __forceinline__ void reduce_and_store_tile(const Arguments& args, const Tile& tile,
                                                      const Accumulator<T>& sum, const Columns<T>& columns,
                                                      int warp, unsigned rank) {
  const Control& control = control_block();
  const unsigned splits = args.plan.splits, rows = min(tile.row_end - tile.row, T::kTokens);
  const unsigned live = Fragments<T>::with_tokens(rows),
                 owned = args.cluster_size.divide(live + splits - 1 - rank);
  // For each fragment that the CTA owns, one from every sender.
  float4* inbox = reinterpret_cast<float4*>(Shared<T>{args.layout}.staging()) + lane_index();

  // Inboxes with room of their own were ready from the start.
  if (args.layout.staging == 0) {
    sync_math_warps<T>();
    control.inboxes_ready.arrive(threadIdx.x, threadIdx.x < splits);
    wait(control.inboxes_ready, 0);
  }
#pragma unroll
  for (int i = 0; i < T::kSlabs * T::kFragments; ++i) {
    const int slab = i / T::kFragments, place = i % T::kFragments;
    const unsigned fragment = Fragments<T>::index(T::mma_row(warp, slab) / 16, place);
    const unsigned owner = fragment - args.cluster_size.divide(fragment) * splits;
    const float* four = sum[slab] + 4 * place;
    float4* to = inbox + 32 * (fragment - owner + rank);
    if (fragment < live && owner != rank) send(four, to, control.inbox_full, owner);
    // The way between SMs carries only some 20 bytes a nanosecond, even to the sender itself.
    if (fragment < live && owner == rank) *to = {four[0], four[1], four[2], four[3]};
  }
  if (threadIdx.x == 0) control.inbox_full.arrive_and_expect_tx(owned * (splits - 1) * 32 * sizeof(float4));
  __syncwarp();
  sync_math_warps<T>();

  const TileOutput<T> out(args, tile);
  // Nothing is sent to a CTA but what it waits for here, so it may then exit.
  wait(control.inbox_full, 0);
#pragma unroll 1
  for (unsigned first = warp * splits; first + rank < live; first += T::kMathWarps * splits) {
    float total[4] = {};
#pragma unroll
    for (unsigned sender = 0; sender < kMaxCluster; ++sender) {
      if (sender >= splits) continue;
      const float4 part = inbox[32 * (first + sender)];
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    const int mma_row = 16 * Fragments<T>::strip(first + rank),
              column = 8 * Fragments<T>::place(first + rank);
    if (columns.scales != nullptr) columns.scale(total, mma_row, column);
    if (columns.bias != nullptr) columns.add_bias(total, mma_row, column);
    out.store(total, mma_row, column);
  }
}

}  // namespace fp8blk::sm90
