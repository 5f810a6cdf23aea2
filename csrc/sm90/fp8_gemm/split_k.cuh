// Summing a tile whose K is split over a cluster. The tile's fragments are dealt out to its CTAs. Each CTA
// writes its partial sums from its registers into their owners' inboxes, then adds up its own inbox in the
// order of K, and stores the result.
#pragma once

#include "sm90/fp8_gemm/epilogue.cuh"

namespace fp8blk::sm90::fp8 {

// Writes into the CTA `rank`, and counts the bytes on its copy of `barrier`.
__device__ __forceinline__ void send(const float* four, const float4* to, uint32_t barrier, int rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          cute::set_block_rank(cute::cast_smem_ptr_to_uint(to), rank)),
      "r"(cute::set_block_rank(barrier, rank)), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
      : "memory");
}

// Numbers a tile's fragments so that those of its first tokens come first. A warp tile is 16 of wgmma's rows.
template <class T>
struct Fragments {
  static constexpr unsigned kWarpTiles = T::kSlabs * T::kMathWarps, kInWarpTile = T::kFragments;

  static __device__ __forceinline__ unsigned index(int warp_tile, int place) {
    return T::kSwapAB ? place * kWarpTiles + warp_tile : warp_tile * kInWarpTile + place;
  }
  static __device__ __forceinline__ int warp_tile(unsigned i) {
    return T::kSwapAB ? i % kWarpTiles : i / kInWarpTile;
  }
  static __device__ __forceinline__ int place(unsigned i) {
    return T::kSwapAB ? i / kWarpTiles : i % kInWarpTile;
  }
  static __device__ __forceinline__ unsigned with_tokens(unsigned tokens) {
    return T::kSwapAB ? ceil_div(tokens, 8u) * kWarpTiles : ceil_div(tokens, 16u) * kInWarpTile;
  }
};

// A CTA's share of the work. For each fragment that it owns, its inbox has one from every sender.
template <class T>
class SplitSum {
 public:
  __device__ __forceinline__ SplitSum(const Arguments& args, const Tile& tile, int warp, unsigned rank)
      : args_(args),
        inbox_(reinterpret_cast<float4*>(Shared<T>{args.layout}.staging()) + lane_index()),
        warp_(warp),
        rank_(rank),
        splits_(args.plan.splits),
        live_(Fragments<T>::with_tokens(min(tile.row_end - tile.row, T::kTokens))) {}

  __device__ __forceinline__ unsigned bytes_from_others() const {
    return args_.cluster_size.divide(live_ + splits_ - 1 - rank_) * (splits_ - 1) * 32 * sizeof(float4);
  }

  __device__ __forceinline__ void deal_out(const Accumulator<T>& sum) const {
    constexpr int kCount = T::kSlabs * T::kFragments;
    static_assert(kCount <= 32);
    // Lane i works out where the warp's i-th fragment goes.
    const unsigned own = lane_index(), fragment = Fragments<T>::index(
                                           T::mma_row(warp_, own / T::kFragments) / 16, own % T::kFragments);
    const unsigned owner = fragment - args_.cluster_size.divide(fragment) * splits_;
    const unsigned place_and_owner = (fragment - owner + rank_) << 8 | owner;
    const unsigned here = __ballot_sync(~0u, fragment < live_ && owner == rank_),
                   away = __ballot_sync(~0u, fragment < live_ && owner != rank_);
    // Through a shuffle, or ptxas would work the address out again for each, from a slow register.
    const uint32_t barrier = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(&control_block().inbox_full), 0);
    unsigned ways[kCount];  // all at once, so that the shuffles overlap
#pragma unroll
    for (int i = 0; i < kCount; ++i) ways[i] = __shfl_sync(~0u, place_and_owner, i);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float* four = sum[i / T::kFragments] + 4 * (i % T::kFragments);
      float4* to = inbox_ + 32 * (ways[i] >> 8);
      if (away & 1u << i) send(four, to, barrier, ways[i] & 0xFF);
      // The way between SMs is slow, even to the sender itself.
      if (here & 1u << i) *to = {four[0], four[1], four[2], four[3]};
    }
  }

  // For more than half of kSenders CTAs.
  template <unsigned kSenders>
  __device__ __forceinline__ void add_up(const Columns<T>& columns, const TileOutput<T>& out) const {
#pragma unroll 1
    for (unsigned first = warp_ * splits_; first + rank_ < live_; first += T::kMathWarps * splits_) {
      float total[4] = {};
#pragma unroll
      for (unsigned sender = 0; sender < kSenders; ++sender) {
        if (sender > kSenders / 2 && sender >= splits_) continue;
        const float4 part = inbox_[32 * (first + sender)];
        total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
      }
      const int mma_row = 16 * Fragments<T>::warp_tile(first + rank_),
                column = 8 * Fragments<T>::place(first + rank_);
      if (columns.scales != nullptr) columns.scale(total, mma_row, column);
      if (columns.bias != nullptr) columns.add_bias(total, mma_row, column);
      out.store(total, mma_row, column);
    }
  }

 private:
  const Arguments& args_;
  float4* const inbox_;
  const unsigned warp_, rank_, splits_, live_;
};

template <class T>
__device__ __forceinline__ void reduce_and_store_tile(const Arguments& args, const Tile& tile,
                                                      const Accumulator<T>& sum, const Columns<T>& columns,
                                                      int warp, unsigned rank) {
  const Control& control = control_block();
  const unsigned splits = args.plan.splits;
  const SplitSum<T> split(args, tile, warp, rank);
  // Inboxes with room of their own were ready from the start.
  if (args.layout.staging == 0) {
    sync_math_warps<T>();
    control.inboxes_ready.arrive(threadIdx.x, threadIdx.x < splits);
    wait(control.inboxes_ready, 0);
  }
  split.deal_out(sum);
  if (threadIdx.x == 0) control.inbox_full.arrive_and_expect_tx(split.bytes_from_others());
  __syncwarp();
  sync_math_warps<T>();

  const TileOutput<T> out(args, tile);
  // Nothing is sent to a CTA but what it waits for here, so it may then exit.
  wait(control.inbox_full, 0);
  if (splits == 2) {
    split.template add_up<2>(columns, out);
  } else if (splits <= 4) {
    split.template add_up<4>(columns, out);
  } else {
    split.template add_up<kMaxCluster>(columns, out);
  }
}

}  // namespace fp8blk::sm90::fp8
