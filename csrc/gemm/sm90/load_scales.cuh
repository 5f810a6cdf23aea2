// The scale warps: read scales of any type and strides, and put them in the stages as fp32. In the
// variants that quantize, they make the tokens' codes and scales as well.
#pragma once

#include "common/launch.cuh"
#include "gemm/sm90/shared_memory.cuh"
#include "quantize/encode.cuh"

namespace fp8blk::sm90 {

// Reads kCount scales of each of kGroups groups into registers, lane by lane, and later stores them.
// All loads are issued before any is used, so their latencies overlap.
template <int kCount, int kGroups>
class ScaleReader {
  static constexpr int kPerLane = ceil_div(kCount, 32);

 public:
  // `row_of(i)` is the row that holds this lane's i-th scale. Strides fit 32 bits, so that an address is
  // one multiply-add.
  template <class F>
  __device__ __forceinline__ void fetch(const View& scales, const char* base,
                                        const unsigned (&groups)[kGroups], F row_of) {
    const uint64_t row_stride = uint32_t(scales.row_stride), column_stride = uint32_t(scales.column_stride);
    with_bits_type(scales.element, [&]<class Bits>(Bits) {
      const unsigned packing = sizeof(Bits) == 1 && scales.element == Element::kPackedExponents ? 2 : 0;
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const char* column = base + (groups[g] >> packing) * column_stride + groups[g] % (1u << packing);
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          bits_[g][i] = *reinterpret_cast<const Bits*>(column + unsigned(row_of(i)) * row_stride);
        }
      }
    });
  }

  __device__ __forceinline__ void widen(Element element) {
    if (element == Element::kFloat32) return;
#pragma unroll
    for (auto& group : bits_) {
#pragma unroll
      for (uint32_t& bits : group) bits = __float_as_uint(bits_to_float(bits, element));
    }
  }

  __device__ __forceinline__ void store(int group, float* destination) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int index = 32 * i + lane_index();
      if (kCount % 32 == 0 || index < kCount) destination[index] = __uint_as_float(bits_[group][i]);
    }
  }

 private:
  uint32_t bits_[kGroups][kPerLane];
};

// Quantizes one K block of a tile's tokens, four rows at a time and eight lanes to a row.
template <class T>
class TokenQuantizer {
  static constexpr int kPasses = T::kTokens / 4;

 public:
  __device__ __forceinline__ void fetch(const GemmParams& params, const Tile& tile, int block) {
    const int column = block * kBlockK + lane_index() % 8 * kStrip;
    const char* address = params.a.row(0, tile.row + lane_index() / 8) + 2 * int64_t{column};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, address += 4 * params.a.row_stride) {
      raw_[pass].clear();
      if (tile.row + 4 * pass + lane_index() / 8 < tile.row_end && column < params.shape.k) {
        raw_[pass].load_aligned(address);
      }
    }
  }

  __device__ __forceinline__ void store(const GemmParams& params, const Tile& tile, char* codes,
                                        float* scales) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (tile.row + 4 * pass >= tile.row_end) break;
      Strip values;
      if (params.a.element == Element::kBFloat16) {
        raw_[pass].widen(values);
      } else {
        __builtin_bit_cast(RawStrip<Element::kFloat16>, raw_[pass]).widen(values);
      }
      const QuantizedStrip strip = quantize_strip(values, 8, kDefaultEps, params.scale_format);
      const int row = 4 * pass + lane_index() / 8, chunk = lane_index() % 8;
      // The 128-byte swizzle, as TMA would have written it.
      *reinterpret_cast<uint4*>(codes + row * kBlockK + (chunk ^ row % 8) * 16) = strip.codes;
      if (chunk == 0) scales[row] = strip.scale;
    }
    cutlass::arch::fence_view_async_shared();
  }

 private:
  RawStrip<Element::kBFloat16> raw_[kPasses];
};

// The warps take K blocks in turn, and each fetches a few of its blocks at once. A warp's next stage is
// less than a lap ahead of its last, or its wait could mistake the phase: stages >= T::kScaleWarps.
template <class T>
__device__ __forceinline__ void load_scales(const Arguments& args, const ClusterRole& role, int warp) {
  constexpr int kWeightsPerLane = ceil_div(T::kWeightScales, 32);
  constexpr int kRegistersPerBlock = T::kParts * (ceil_div(T::kTokens, 32) + kWeightsPerLane);
  constexpr int kBlocks =
      T::kQuantizes ? 1 : clamped((T::kFeedRegisters - 24) / 2 / kRegistersPerBlock, 1, 4);
  constexpr int kGroups = kBlocks * T::kParts;
  const Shared<T> shared{args.layout};
  Control& control = shared.control();
  const GemmParams& params = args.params;

  Cursor stage{warp};
  int block = role.blocks.begin + warp;
  for_each_tile(control, [&](const Tile tile, Cursor) {
    int weight_rows[kWeightsPerLane];
#pragma unroll
    for (int i = 0; i < kWeightsPerLane; ++i) {
      const int index = min(32 * i + lane_index(), T::kWeightScales - 1);
      const unsigned row = min(tile.column + index * T::kWeightsPerScale, params.shape.n - 1);
      weight_rows[i] = row / params.shape.block_n;
    }
    const char* token_base = params.a_scales.row(token_batch(args, tile), 0);
    const char* weight_base = params.w_scales.row(tile.batch, 0);
    // Keeps the work above ahead of the wait.
#pragma unroll
    for (int i = 0; i < kWeightsPerLane; ++i) asm volatile("" : "+r"(weight_rows[i]));
    wait_for_previous_kernel();

    while (block < role.blocks.end) {
      unsigned groups[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        groups[g] = args.groups.of_part((block + g / T::kParts * T::kScaleWarps) * T::kParts + g % T::kParts);
      }
      ScaleReader<T::kWeightScales, kGroups> weights;
      std::conditional_t<T::kQuantizes, TokenQuantizer<T>, ScaleReader<T::kTokens, kGroups>> tokens;
      weights.fetch(params.w_scales, weight_base, groups, [&](int i) { return weight_rows[i]; });
      if constexpr (T::kQuantizes) {
        tokens.fetch(params, tile, block);
      } else {
        tokens.fetch(params.a_scales, token_base, groups,
                     [&](int i) { return min(tile.row + 32 * i + lane_index(), tile.row_end - 1); });
        tokens.widen(params.a_scales.element);
      }
      weights.widen(params.w_scales.element);

#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        if (block >= role.blocks.end) break;
        stage.wait_free(control.stage_free);
#pragma unroll
        for (int part = 0; part < T::kParts; ++part) {
          float* token_scales = shared.token_scales(stage.index, part);
          if constexpr (T::kQuantizes) {
            tokens.store(params, tile, shared.tokens(stage.index), token_scales);
          } else {
            tokens.store(b * T::kParts + part, token_scales);
          }
          weights.store(b * T::kParts + part, shared.weight_scales(stage.index, part));
        }
        warp_arrive(control.stage_full[stage.index]);
        stage.advance(args.plan.stages, T::kScaleWarps);
        block += T::kScaleWarps;
      }
    }
    block -= role.blocks.end - role.blocks.begin;
  });
}

}  // namespace fp8blk::sm90
