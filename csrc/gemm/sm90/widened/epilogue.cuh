// Summing a tile whose K is split over a cluster, and storing a tile.
#pragma once

#include "gemm/sm90/widened/mainloop.cuh"
#include "gemm/sm90/widened/recompute.cuh"

namespace fp8blk::sm90::widened {

// The tile's fragments are dealt out among the CTAs that share its K. Each warp sends every fragment to its
// owner's inbox, and adds up its own in the order of K. Returns a bit for each of those.
template <class T>
__device__ __forceinline__ uint32_t sum_over_cluster(const Arguments& args, Sums<T>& sums, int warp,
                                                     int rank) {
  const int splits = args.plan.splits;
  const char* inbox = first_stage() + args.layout.staging + lane_index() * 16;
  const Barrier& inbox_full = barriers().inbox_full;
  // A fragment has a place for each sender, from the multiple of `splits` at or below its index.
  const auto first_place = [&](int f) { return int(args.splits.divide(warp * T::kFragments + f)) * splits; };
  const auto owner_of = [&](int f) { return warp * T::kFragments + f - first_place(f); };

  if (threadIdx.x == 0) {
    const int owned = args.splits.divide(T::kMathWarps * T::kFragments + splits - 1 - rank);
    inbox_full.arrive_and_expect_tx(owned * splits * kFragmentBytes);
  }
#pragma unroll
  for (int f = 0; f < T::kFragments; ++f) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::
            "r"(cute::set_block_rank(address_of(inbox + (first_place(f) + rank) * kFragmentBytes),
                                     owner_of(f))),
        "f"(sums[4 * f]), "f"(sums[4 * f + 1]), "f"(sums[4 * f + 2]), "f"(sums[4 * f + 3]),
        "r"(cute::set_block_rank(address_of(&inbox_full), owner_of(f)))
        : "memory");
  }
  // Every warp waits, so the CTA outlives all writes into it.
  wait(inbox_full, 0);

  uint32_t owned = 0;
#pragma unroll
  for (int f = 0; f < T::kFragments; ++f) {
    if (owner_of(f) != rank) continue;
    owned |= 1u << f;
    float4 total{};
#pragma unroll 2
    for (int sender = 0; sender < splits; ++sender) {
      const float4 part =
          *reinterpret_cast<const float4*>(inbox + (first_place(f) + sender) * kFragmentBytes);
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    sums[4 * f] = total.x, sums[4 * f + 1] = total.y, sums[4 * f + 2] = total.z, sums[4 * f + 3] = total.w;
  }
  return owned;
}

// What turns a thread's sums into results.
class Finish {
 public:
  __device__ __forceinline__ Finish(const Arguments& args, const Tile& tile, int warp) {
    const View& bias = args.params.bias;
    if (bias.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int weight = min(tile.column + warp * 16 + lane_index() / 4 + 8 * i, args.params.shape.n - 1);
      bias_[i] = load_float(bias.at(tile.batch, 0, weight), bias.element);
    }
  }

  template <int kCount>
  __device__ __forceinline__ float operator()(const float (&sums)[kCount], int i) const {
    return __fmaf_rn(sums[i], 1.0f / (1 << kWeightShift), bias_[i / 2 % 2]);
  }

 private:
  float bias_[2] = {};
};

// Stores the fragments that have a bit in `fragments`, value by value.
template <class T>
__device__ __forceinline__ void store_by_lanes(const Arguments& args, const Tile& tile, const Sums<T>& sums,
                                               const Finish& finish, int warp, uint32_t fragments) {
  const View& out = args.params.out;
  const int first_weight = tile.column + warp * 16;
  const int token = tile.row + lane_index() % 4 * 2, weight = first_weight + lane_index() / 4;
  const int tokens = tile.row_end - token, weights = args.params.shape.n - weight;
  char* origin = out.at(tile.batch, token, weight);
  uint32_t suspects[4] = {};
#pragma unroll
  for (int f = 0; f < T::kFragments; ++f, origin += 8 * out.row_stride) {
    if ((fragments >> f & 1) == 0) continue;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (8 * f + i % 2 >= tokens || i / 2 * 8 >= weights) continue;
      store_float(origin + i % 2 * out.row_stride + i / 2 * 8 * out.column_stride, out.element,
                  finish(sums, 4 * f + i));
      if (!isfinite(sums[4 * f + i])) suspects[i] |= 1u << f;
    }
  }
  recompute_suspects(args, tile, first_weight, suspects);
}

// A barrier of the calling warpgroup. Returns whether any of its threads voted.
__device__ __forceinline__ bool sync_warpgroup(int warp, bool vote = false) {
  uint32_t any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(1 + warp / 4), "r"(uint32_t{vote})
               : "memory");
  return any;
}

// Lays the warp's results out as TMA takes them: 128 swizzled bytes for each token. Returns whether the
// thread's are finite.
template <class T, Element kElement>
__device__ __forceinline__ bool fill_staging(char* staging, const Sums<T>& sums, const Finish& finish,
                                             int warp) {
  using Pair = std::conditional_t<kElement == Element::kBFloat16, __nv_bfloat162, __half2>;
  const unsigned lane = lane_index();
  char* row = staging + (lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
  Pair probes[2] = {};  // 0 times each result
#pragma unroll
  for (int f = 0; f < T::kFragments; f += 2) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack_pair(finish(sums, 4 * f + 2 * i), finish(sums, 4 * f + 2 * i + 1), kElement);
      probes[i % 2] = __hfma2(reinterpret_cast<const Pair&>(pairs[i]), Pair{}, probes[i % 2]);
    }
    cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                  *reinterpret_cast<cute::uint128_t*>(row + f * 8 * 128));
  }
  return __hbeq2(probes[0], probes[1]);
}

// A warpgroup calls. Stores nothing, and returns false, unless all its results are finite.
template <class T>
__device__ __forceinline__ bool store_by_tma(const Arguments& args, const Tile& tile, const Sums<T>& sums,
                                             const Finish& finish, int warp) {
  char* staging = first_stage() + args.layout.staging + warp / 4 * T::kTokens * 128;
  const bool issues = threadIdx.x % 128 == 0;
  cute::tma_store_wait<0>();  // for the last tile's store to have read the staging; other threads have none
  sync_warpgroup(warp);
  const bool finite = args.params.out.element == Element::kBFloat16
                          ? fill_staging<T, Element::kBFloat16>(staging, sums, finish, warp)
                          : fill_staging<T, Element::kFloat16>(staging, sums, finish, warp);
  cute::tma_store_fence();
  if (sync_warpgroup(warp, !finite)) return false;
  if (issues) {
    cute::SM90_TMA_STORE_3D::copy(&args.out_map, staging, tile.column + warp / 4 * 64, tile.row, tile.batch);
    cute::tma_store_arrive();
  }
  __syncwarp();
  return true;
}

}  // namespace fp8blk::sm90::widened
