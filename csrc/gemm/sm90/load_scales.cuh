// The two scale warps: read scales of any type and strides, and hand them to the math warps as fp32, in
// chunks of several K blocks. Each instruction here delays a math warp, so little is done for each block.
#pragma once

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "gemm/sm90/shared_memory.cuh"

namespace fp8blk::sm90 {

// Carries one operand's scales for kParts promotions, kCount each, through a warp's registers. All loads are
// issued before any is used, so their latencies overlap.
template <int kCount, int kParts>
class ScaleCarrier {
  static_assert(32 % kCount == 0 || kCount % 32 == 0);
  static constexpr int kLoads = ceil_div(kCount * kParts, 32);

 public:
  // `row_of(i)` is the row of the tile's scale i. Strides fit 32 bits, so an address is one multiply-add.
  template <class F>
  __device__ __forceinline__ void load(const View& scales, int batch, ScaleGroups groups, int first_part,
                                       F row_of) {
    const uint64_t row_stride = uint32_t(scales.row_stride), column_stride = uint32_t(scales.column_stride);
    const char* base = scales.row(batch, 0);
    with_bits_type(scales.element, [&]<class Bits>(Bits) {
      const unsigned packing = sizeof(Bits) == 1 && scales.element == Element::kPackedExponents ? 2 : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const unsigned group = groups.of_part(first_part + 32 * i / kCount + lane_ / kCount);
        const char* column = base + (group >> packing) * column_stride + group % (1u << packing);
        const unsigned row = row_of(32 * i % kCount + lane_ % kCount);
        bits_[i] = __ldcg(reinterpret_cast<const Bits*>(column + row * row_stride));
      }
    });
  }

  // For fp32 scales of neighbouring rows, from a 16-byte boundary: a quarter of the instructions.
  __device__ __forceinline__ void load_vectors(const char* first_row, uint32_t column_stride, int rows,
                                               ScaleGroups groups, int first_part) {
#pragma unroll
    for (int i = 0; i < kLoads; i += 4) {
      const unsigned index = 32 * i + 4 * lane_;
      const char* column = first_row + uint64_t{groups.of_part(first_part + index / kCount)} * column_stride;
      const uint4 v = __ldcg(reinterpret_cast<const uint4*>(column + 4 * min(index % kCount, rows - 4)));
      bits_[i] = v.x, bits_[i + 1] = v.y, bits_[i + 2] = v.z, bits_[i + 3] = v.w;
    }
  }

  __device__ __forceinline__ void store(Element element, float* to) {
    if (element != Element::kFloat32) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) bits_[i] = __float_as_uint(bits_to_float(bits_[i], element));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = 32 * i + lane_;
      if (32 * i + 32 <= kCount * kParts || index < kCount * kParts) to[index] = __uint_as_float(bits_[i]);
    }
  }

  __device__ __forceinline__ void store_vectors(float* to) const {
#pragma unroll
    for (int i = 0; i < kLoads; i += 4) {
      reinterpret_cast<uint4*>(to)[8 * i + lane_] = {bits_[i], bits_[i + 1], bits_[i + 2], bits_[i + 3]};
    }
  }

 private:
  const unsigned lane_ = recomputed_from(lane_index()) & 31;
  uint32_t bits_[kLoads];
};

// Dead rows take a live row's scales.
template <class T>
__device__ __forceinline__ void load_token_scales(const Arguments& args, const Tile& tile, int first_part,
                                                  float* to) {
  constexpr int kParts = T::kChunkBlocks * T::kParts;
  const View& scales = args.params.a_scales;
  const int batch = token_batch(args, tile), rows = min(args.params.shape.m - tile.row, T::kTokens);
  // Batches are what fits the registers.
  if (T::kTokens >= 64 && args.has_vector_scales && rows > 0 && (tile.row | rows) % 4 == 0) {
    constexpr int kBatch = T::kTokens > 128 ? 2 : kParts;
#pragma unroll 1
    for (int part = 0; part < kParts; part += kBatch) {
      ScaleCarrier<T::kTokens, kBatch> carrier;
      carrier.load_vectors(scales.row(batch, 0) + 4 * int64_t{tile.row}, scales.column_stride, rows,
                           args.groups, first_part + part);
      carrier.store_vectors(to + part * T::kTokens);
    }
  } else {
    constexpr int kBatch = least(256 / T::kTokens, kParts);
#pragma unroll 1
    for (int part = 0; part < kParts; part += kBatch) {
      ScaleCarrier<T::kTokens, kBatch> carrier;
      carrier.load(scales, batch, args.groups, first_part + part,
                   [&](int i) { return min(tile.row + i, tile.row_end - 1); });
      carrier.store(scales.element, to + part * T::kTokens);
    }
  }
}

template <class T>
__device__ __forceinline__ void load_chunk(const Arguments& args, const Tile& tile, int block, int slot) {
  const Shared<T> shared{args.layout};
  const GemmParams& params = args.params;
  ScaleCarrier<T::kWeightScaleSlots, T::kChunkBlocks * T::kParts> weights;
  weights.load(params.w_scales, tile.batch, args.groups, block * T::kParts, [&](int i) {
    return args.block_n.divide(min(tile.column + i * T::kWeightsPerScale, params.shape.n - 1));
  });
  if constexpr (!T::kQuantizes)
    load_token_scales<T>(args, tile, block * T::kParts, shared.token_scales(slot));
  weights.store(params.w_scales.element, shared.weight_scales(slot));
}

template <class T>
__device__ __forceinline__ void load_bias(const GemmParams& params, const Tile& tile, float* to) {
#pragma unroll 2
  for (int i = lane_index(); i < T::kWeights; i += 32) {
    to[i] = load_float(params.bias.at(tile.batch, 0, min(tile.column + i, params.shape.n - 1)),
                       params.bias.element);
  }
}

// The warps take chunks in turn. Chunks are freed in order, so neither can mistake a phase.
template <class T>
__device__ __forceinline__ void load_scales(const Arguments& args, const ClusterRole& role, int warp) {
  const Shared<T> shared{args.layout};
  Control& control = control_block();
  wait_for_previous_kernel();
  Cursor chunk;
  bool my_turn = warp == 0;
  for_each_tile(control, [&](const Tile& tile, Cursor slot) {
#pragma unroll 1
    for (int block = role.blocks.begin; block < role.blocks.end; block += T::kChunkBlocks) {
      if (my_turn) {
        chunk.wait_free(control.chunk_free);
        load_chunk<T>(args, Tile(tile), block, chunk.index);
        warp_arrive(control.chunk_full[chunk.index]);
      }
      my_turn = !my_turn;
      chunk.advance(kChunkSlots);
    }
    if (warp == 1 && args.params.bias.data != nullptr) {
      load_bias<T>(args.params, tile, shared.bias(slot.index));
      warp_arrive(control.bias_full[slot.index]);
    }
  });
}

}  // namespace fp8blk::sm90
