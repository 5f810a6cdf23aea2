// Summing a tile whose K is split over a cluster. Fragments are dealt out to the CTAs in turn. Every CTA
// sends each fragment to its owner, which adds them in the order of K and stores the result.
#pragma once

#include "gemm/sm90/epilogue.cuh"

namespace fp8blk::sm90 {

template <class T>
__device__ __forceinline__ int owned_fragments(int splits, int rank) {
  return ceil_div(unsigned(T::kMathWarps * T::kSlabs * T::kFragments - rank), unsigned(splits));
}

// Writes 16 bytes to the CTA `rank`, and counts them on its copy of `barrier`.
__device__ __forceinline__ void send(const float* values, const void* destination, const Barrier& barrier,
                                     int rank) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          cute::set_block_rank(cute::cast_smem_ptr_to_uint(destination), rank)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
      "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(&barrier), rank))
      : "memory");
}

template <class T>
__device__ __forceinline__ void reduce_and_store_tile(const Arguments& args, const Tile& tile,
                                                      const Accumulator<T>& sum, const float* bias, int warp,
                                                      int rank) {
  const int splits = args.plan.splits;
  const Barrier& full = Shared<T>{args.layout}.control().partial_sums_full;
  float4* inbox = reinterpret_cast<float4*>(shared_bytes) + lane_index();  // [owned fragment][sender][lane]
  const unsigned reciprocal = 65535u / splits + 1;                         // divides exactly up to 8191
  const int owned = owned_fragments<T>(splits, rank);
  const FragmentWriter<T> writer(args, tile);

  // The inbox lies in the stages, so every CTA must be done with them. The other warps count as
  // arrived when they exit.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
#pragma unroll
  for (int i = 0; i < T::kSlabs * T::kFragments; ++i) {
    const int fragment = i * T::kMathWarps + warp, place = fragment * reciprocal >> 16;
    send(sum[i / T::kFragments] + i % T::kFragments * 4, inbox + (place * splits + rank) * 32, full,
         fragment - place * splits);
  }

  full.wait(0);
#pragma unroll 1
  for (int place = warp; place < owned; place += T::kMathWarps) {
    float total[4] = {};
#pragma unroll
    for (int sender = 0; sender < kMaxCluster; ++sender) {
      const float4 part = sender < splits ? inbox[(place * splits + sender) * 32] : float4{};
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    const unsigned fragment = place * splits + rank, i = fragment / T::kMathWarps;
    const int mma_row = T::mma_row(fragment % T::kMathWarps, i / T::kFragments);
    const int mma_column = i % T::kFragments * 8;
    if (bias != nullptr) add_bias<T>(total, bias, mma_row, mma_column);
    writer.store(total, args.params.out.element, mma_row, mma_column);
  }
}

}  // namespace fp8blk::sm90
