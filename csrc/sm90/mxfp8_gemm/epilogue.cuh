// Summing a tile whose K is split over a cluster, and storing a tile.
#pragma once

#include "sm90/mxfp8_gemm/operands.cuh"
#include "sm90/mxfp8_gemm/recompute.cuh"

namespace fp8blk::sm90::mxfp8 {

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

// Where a thread's sums go, and what turns them into results.
template <class T>
class Finish {
 public:
  __device__ __forceinline__ Finish(const Arguments& args, const Tile& tile, int warp)
      : args_(args), tile_(tile), warp_(warp) {
    const View& bias = args.params.bias;
    if (bias.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kBiases; ++i) {
      const int weight = T::kWeightPass ? 32 * i + lane_index() : first_row() + 8 * i;
      bias_[i] = load_float(bias.at(tile.batch, 0, min(tile.column + weight, args.params.shape.n - 1)),
                            bias.element);
    }
  }

  // The whole warp must call.
  __device__ __forceinline__ float operator()(const Sums<T>& sums, int i) const {
    const float bias = T::kWeightPass
                           ? __shfl_sync(~0u, bias_[i / 16 % kBiases], i / 4 % 4 * 8 + first_column() + i % 2)
                           : bias_[i / 2 % 2];
    return __fmaf_rn(sums[i], 1.0f / (1 << kWeightShift), bias);
  }

  // Stores the fragments that have a bit in `fragments`, straight from the registers.
  __device__ __forceinline__ void store_by_lanes(const Sums<T>& sums, uint32_t fragments) const {
    const View& out = args_.params.out;
    const int tokens = tile_.row_end - tile_.row, weights = args_.params.shape.n - tile_.column;
    const int rows = (T::kWeightPass ? tokens : weights) - first_row();
    const int columns = (T::kWeightPass ? weights : tokens) - first_column();
    uint32_t live[4], suspects[4] = {};  // a bit for each fragment
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      live[i] = i / 2 * 8 < rows ? fragments & __funnelshift_lc(~0u, 0, max(columns - i % 2 + 7, 0) / 8) : 0;
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f) suspects[i] |= isfinite(sums[4 * f + i]) ? 0 : 1u << f;
      suspects[i] &= live[i];
    }

    if constexpr (T::kWeightPass) {
      store_fours(sums, live, out.at(tile_.batch, tile_.row + first_row(), tile_.column + first_column()));
    } else {
      char* to = out.at(tile_.batch, tile_.row + first_column(), tile_.column + first_row());
      out.element == Element::kFloat32 ? store_values<float>(sums, live, to)
                                       : store_values<uint16_t>(sums, live, to);
    }
    recompute_suspects<T::kWeightPass>(args_, tile_, warp_ * 16, suspects);
  }

 private:
  // For the thread's two rows; or the warp shares those of all columns.
  static constexpr int kBiases = T::kWeightPass ? (T::kFragments + 3) / 4 : 2;

  __device__ __forceinline__ int first_row() const { return warp_ * 16 + lane_index() / 4; }
  __device__ __forceinline__ int first_column() const { return lane_index() % 4 * 2; }

  template <class Stored>
  __device__ __forceinline__ void store_values(const Sums<T>& sums, const uint32_t (&live)[4],
                                               char* to) const {
    const View& out = args_.params.out;
#pragma unroll
    for (int f = 0; f < T::kFragments; ++f, to += 8 * out.row_stride) {
      asm volatile("" : "+l"(to));  // or all addresses are worked out first, and spill
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        const float upper = (*this)(sums, 4 * f + token), lower = (*this)(sums, 4 * f + token + 2);
        const uint32_t pair = pack_pair(upper, lower, out.element);
        Stored* row = reinterpret_cast<Stored*>(to + token * out.row_stride);
        if (live[token] >> f & 1) __stcg(row, sizeof(Stored) == 4 ? Stored(upper) : Stored(pair));
        if (live[token + 2] >> f & 1)
          __stcg(row + 8, sizeof(Stored) == 4 ? Stored(lower) : Stored(pair >> 16));
      }
    }
  }

  // The results are bf16, as the tokens are, and n is a multiple of 4. Neighbouring lanes swap halves of two
  // fragments, so that a quad writes a whole sector.
  __device__ __forceinline__ void store_fours(const Sums<T>& sums, const uint32_t (&live)[4],
                                              char* origin) const {
    const int odd = lane_index() % 2;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      auto* to =
          reinterpret_cast<uint2*>(origin + lower * 8 * args_.params.out.row_stride + odd * (8 - 2) * 2);
#pragma unroll
      for (int f = 0; f < T::kFragments; f += 2) {
        const auto pair = [&](int i) {
          return pack_pair((*this)(sums, i), (*this)(sums, i + 1), Element::kBFloat16);
        };
        const uint32_t left = pair(4 * f + 2 * lower), right = pair(4 * f + 4 + 2 * lower);
        const uint32_t other = __shfl_xor_sync(~0u, odd ? left : right, 1);
        if (live[2 * lower] >> odd >> f & 1) to[2 * f] = odd ? uint2{other, right} : uint2{left, other};
      }
    }
  }

  const Arguments& args_;
  const Tile& tile_;
  const int warp_;
  float bias_[kBiases] = {};
};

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
__device__ __forceinline__ bool fill_staging(char* staging, const Sums<T>& sums, const Finish<T>& finish,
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
                                             const Finish<T>& finish, int warp) {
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

}  // namespace fp8blk::sm90::mxfp8
