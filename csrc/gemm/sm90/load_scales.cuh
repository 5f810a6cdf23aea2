// The two scale warps: read scales of any type and strides, and hand them to the math warps as fp32, in
// chunks of several K blocks. Each instruction here delays a math warp, and with it a whole warpgroup, so
// whatever can be is worked out once for a tile.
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
  static constexpr int kRows = ceil_div(kCount, 32);  // for each lane

  static __device__ __forceinline__ int scale_of_row(int i) { return 32 * i + lane_index() % kCount; }

  // `row(i)` is where the lane's i-th row starts. Strides fit 32 bits, so an address is one multiply-add.
  template <class F>
  __device__ __forceinline__ void load(const View& scales, ScaleGroups groups, int first_part, F row) {
    const uint64_t column_stride = uint32_t(scales.column_stride);
    with_bits_type(scales.element, [&]<class Bits>(Bits) {
      const unsigned packing = sizeof(Bits) == 1 && scales.element == Element::kPackedExponents ? 2 : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const unsigned group = groups.of_part(first_part + 32 * i / kCount + lane_ / kCount);
        const char* address = row(i % kRows) + (group >> packing) * column_stride + group % (1u << packing);
        bits_[i] = __ldcg(reinterpret_cast<const Bits*>(address));
      }
    });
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

 private:
  const unsigned lane_ = recomputed_from(lane_index()) & 31;
  uint32_t bits_[kLoads];
};

// A tile's token scales. Dead rows get some other row's.
template <class T>
class TokenScales {
  static constexpr int kParts = T::kChunkBlocks * T::kParts;
  using Vector = std::conditional_t<T::kTokens >= 128, float4, float2>;
  static constexpr int kWidth = sizeof(Vector) / sizeof(float);

  // Columns of fp32, as the quantizers lay them out, are copied with next to no arithmetic.
  enum class Way { kAny, kFloats, kVectors };

 public:
  __device__ __forceinline__ TokenScales(const Arguments& args, const Tile& tile) : args_(args) {
    const View& scales = args.params.a_scales;
    const int rows = min(args.params.shape.m - tile.row, T::kTokens);
    const bool whole = rows == T::kTokens, one_load = rows > 0 && T::kTokens == 32 * kWidth;
    if (T::kTokens < 64 || !args.has_scale_columns) return;
    if (args.has_aligned_scale_columns && (tile.row | rows) % kWidth == 0 && (whole || one_load)) {
      way_ = Way::kVectors;
    } else if (whole) {
      way_ = Way::kFloats;
    }
    const int own_row = way_ == Way::kVectors ? min(lane_index() * kWidth, rows - kWidth) : lane_index();
    first_ = scales.row(token_batch(args, tile), 0) + 4 * int64_t{tile.row + own_row};
  }

  __device__ __forceinline__ void copy(const Tile& tile, int first_part, float* to) const {
    if constexpr (T::kTokens >= 64) {
      if (way_ == Way::kVectors) return copy_columns<Vector>(first_part, to);
      if (way_ == Way::kFloats) return copy_columns<float>(first_part, to);
    }
    constexpr int kBatch = least(256 / T::kTokens, kParts);  // what fits the registers
    const View& scales = args_.params.a_scales;
#pragma unroll 1
    for (int part = 0; part < kParts; part += kBatch) {
      ScaleCarrier<T::kTokens, kBatch> carrier;
      const char* base = scales.row(token_batch(args_, tile), 0);
      const int first_row = recomputed_from(tile.row), last_row = tile.row_end - 1;
      carrier.load(scales, args_.groups, first_part + part, [&](int i) {
        return base + uint64_t{unsigned(min(first_row + carrier.scale_of_row(i), last_row))} *
                          uint32_t(scales.row_stride);
      });
      carrier.store(scales.element, to + part * T::kTokens);
    }
  }

 private:
  template <class Unit>
  __device__ __forceinline__ void copy_columns(int first_part, float* to) const {
    constexpr int kLoads = T::kTokens * sizeof(float) / sizeof(Unit) / 32;
    constexpr int kBatch = least(512 / T::kTokens, kParts);
    const uint64_t column_stride = uint32_t(args_.params.a_scales.column_stride);
#pragma unroll 1
    for (int part = 0; part < kParts; part += kBatch) {
      Unit units[kBatch * kLoads];
#pragma unroll
      for (int i = 0; i < kBatch * kLoads; ++i) {
        const unsigned group = min(first_part + part + i / kLoads, args_.groups.last);
        units[i] = __ldcg(reinterpret_cast<const Unit*>(first_ + group * column_stride) + i % kLoads * 32);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kLoads; ++i)
        reinterpret_cast<Unit*>(to + part * T::kTokens)[32 * i + lane_index()] = units[i];
    }
  }

  const Arguments& args_;
  Way way_ = Way::kAny;
  const char* first_ = nullptr;  // this lane's first scale
};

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
  using WeightCarrier = ScaleCarrier<T::kWeightScaleSlots, T::kChunkBlocks * T::kParts>;
  const Shared<T> shared{args.layout};
  const GemmParams& params = args.params;
  Control& control = control_block();
  Cursor chunk;
  bool my_turn = warp == 0;
  for_each_tile(control, [&](const Tile& tile, Cursor slot) {
    const TokenScales<T> tokens(args, tile);
    const char* weight_rows[WeightCarrier::kRows];
#pragma unroll
    for (int i = 0; i < WeightCarrier::kRows; ++i) {
      const int row =
          min(tile.column + WeightCarrier::scale_of_row(i) * T::kWeightsPerScale, params.shape.n - 1);
      weight_rows[i] = params.w_scales.row(tile.batch, args.block_n.divide(row));
    }
    wait_for_previous_kernel();

#pragma unroll 1
    for (int block = role.blocks.begin; block < role.blocks.end; block += T::kChunkBlocks) {
      if (my_turn) {
        chunk.wait_free(control.chunk_free);
        WeightCarrier weights;
        weights.load(params.w_scales, args.groups, block * T::kParts, [&](int i) { return weight_rows[i]; });
        if constexpr (!T::kQuantizes) tokens.copy(tile, block * T::kParts, shared.token_scales(chunk.index));
        weights.store(params.w_scales.element, shared.weight_scales(chunk.index));
        warp_arrive(control.chunk_full[chunk.index]);
      }
      my_turn = !my_turn;
      chunk.advance(kChunkSlots);
    }
    if (warp == 1 && params.bias.data != nullptr) {
      load_bias<T>(params, tile, shared.bias(slot.index));
      warp_arrive(control.bias_full[slot.index]);
    }
  });
}

}  // namespace fp8blk::sm90
