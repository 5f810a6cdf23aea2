// Summing a tile whose K is split over a cluster. Each CTA lays its partial sums out in its outbox, row by
// row, and sends every other CTA a share. It then adds up its own share in the order of K, and stores it.
#pragma once

#include "gemm/sm90/epilogue.cuh"

namespace fp8blk::sm90 {

// Copies into the CTA `rank`, and counts the bytes on its copy of `barrier`.
__device__ __forceinline__ void send(const void* from, const void* to, int bytes, const Barrier& barrier,
                                     int rank) {
  const auto remote = [&](const void* own) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), rank);
  };
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          remote(to)),
      "r"(cute::cast_smem_ptr_to_uint(from)), "r"(bytes), "r"(remote(&barrier))
      : "memory");
}

// One arrival, from this CTA's first threads, on every CTA's copy of `barrier`.
__device__ __forceinline__ void tell_cluster(const Barrier& barrier, int ctas) {
  barrier.arrive(threadIdx.x, threadIdx.x < ctas);
}

template <class T>
__device__ __forceinline__ void fill_outbox(float* outbox, const Accumulator<T>& sum, int warp) {
#pragma unroll
  for (int slab = 0; slab < T::kSlabs; ++slab) {
#pragma unroll
    for (int i = 0; i < 4 * T::kFragments; i += T::kSwapped ? 1 : 2) {
      const auto [token, weight] = token_and_weight<T>(T::mma_row(warp, slab), i / 4 * 8, i % 4);
      float* to = outbox + token * T::kOutboxPitch + weight;
      if constexpr (T::kSwapped) {
        *to = sum[slab][i];
      } else {
        *reinterpret_cast<float2*>(to) = {sum[slab][i], sum[slab][i + 1]};
      }
    }
  }
}

// Stores the first `count` of four neighbouring results.
__device__ __forceinline__ void store_quad(char* to, Element element, float4 values, int count,
                                           bool aligned) {
  if (aligned && element == Element::kFloat32) {
    *reinterpret_cast<float4*>(to) = values;
  } else if (aligned) {
    *reinterpret_cast<uint2*>(to) = {pack_pair(values.x, values.y, element),
                                     pack_pair(values.z, values.w, element)};
  } else {
#pragma unroll 1
    for (int i = 0; i < min(count, 4); ++i, values = {values.y, values.z, values.w, 0}) {
      store_float(to + i * bytes_of(element), element, values.x);
    }
  }
}

template <class T>
__device__ __forceinline__ void reduce_and_store_tile(const Arguments& args, const Tile& tile,
                                                      const Accumulator<T>& sum, const float* bias, int warp,
                                                      int rank) {
  constexpr unsigned kRowQuads = T::kOutboxPitch / 4;  // shares are counted in quads of four floats
  const Shared<T> shared{args.layout};
  const Control& control = control_block();
  const Barrier& inbox_full = control.inbox_full;
  const int splits = args.plan.splits, share = args.quads_in_share;
  const int live_quads = min(tile.row_end - tile.row, T::kTokens) * kRowQuads;
  const auto quads_of = [&](int owner) { return clamped(live_quads - owner * share, 0, share); };
  float4* outbox = reinterpret_cast<float4*>(shared.staging());
  float4* inbox = outbox + T::kTokens * kRowQuads;  // a share from each CTA

  // Inboxes with room of their own were ready from the start.
  const bool in_stages = args.layout.staging == 0;
  if (in_stages) {
    sync_math_warps<T>();
    tell_cluster(control.inboxes_ready, splits);
  }
  fill_outbox<T>(reinterpret_cast<float*>(outbox), sum, warp);
  cutlass::arch::fence_view_async_shared();
  sync_math_warps<T>();
  if (in_stages) wait(control.inboxes_ready, 0);
  if (cute::elect_one_sync()) {
#pragma unroll 1
    for (int owner = warp; owner < splits; owner += T::kMathWarps) {
      if (owner == rank) {
        inbox_full.arrive_and_expect_tx((splits - 1) * quads_of(rank) * 16);
      } else if (quads_of(owner) > 0) {
        send(outbox + owner * share, inbox + rank * share, quads_of(owner) * 16, inbox_full, owner);
      }
    }
  }
  __syncwarp();

  const View& out = args.params.out;
  char* origin = out.at(tile.batch, tile.row, tile.column);
  const int columns = min(args.params.shape.n - tile.column, T::kWeights), quads = quads_of(rank);
  wait(inbox_full, 0);
  tell_cluster(control.mail_delivered, splits);
#pragma unroll 1
  for (int quad = threadIdx.x; quad < quads; quad += 32 * T::kMathWarps) {
    const unsigned index = rank * share + quad;
    const int token = index / kRowQuads, weight = index % kRowQuads * 4;
    if (weight >= columns) continue;
    float4 total{};
    const auto add = [&](float4 part) {
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    };
#pragma unroll 4
    for (int sender = 0; sender < splits; ++sender)
      add(*(sender == rank ? outbox + index : inbox + sender * share + quad));
    if (bias != nullptr) add(*reinterpret_cast<const float4*>(bias + weight));
    store_quad(origin + token * out.row_stride + weight * int(out.column_stride), out.element, total,
               columns - weight, args.params.shape.n % 4 == 0);
  }
  // No CTA may exit while its outbox is being read, or a peer has yet to arrive on its barriers.
  __syncwarp();
  wait(control.mail_delivered, 0);
}

}  // namespace fp8blk::sm90
