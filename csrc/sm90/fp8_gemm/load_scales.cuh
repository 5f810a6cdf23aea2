// The two scale warps: read scales of any type and strides, and hand them to the math warps as fp32, in
// chunks of several K blocks. Each instruction here delays a math warp, and with it a whole warpgroup, so
// whatever can be is worked out once for a tile.
#pragma once

#include "common/elements.cuh"
#include "common/global_memory.cuh"
#include "sm90/fp8_gemm/first_loads.cuh"

namespace fp8blk::sm90::fp8 {

// Carries one operand's scales for kParts promotions, kCount each, through a warp's registers. All loads are
// issued before any is used, so their latencies overlap.
template <int kCount, int kParts, int kPitch = kCount>
class ScaleCarrier {
  static_assert(32 % kCount == 0 || kCount % 32 == 0);
  static constexpr int kLoads = ceil_div(kCount * kParts, 32);

 public:
  static constexpr int kRows = ceil_div(kCount, 32);  // for each lane
  static constexpr bool kAimsAhead = kLoads <= 8;     // more addresses would not fit the registers

  static __device__ __forceinline__ int scale_of_row(int i) { return 32 * i + lane_index() % kCount; }

  // `row(i)` is where the lane's i-th row starts. Strides fit 32 bits, so an address is one multiply-add.
  template <class F>
  __device__ __forceinline__ void aim(const View& scales, ScaleGroups groups, int first_part, F row) {
    const uint64_t column_stride = uint32_t(scales.column_stride);
    const unsigned packing = scales.element == Element::kPackedExponents ? 2 : 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned group = groups.of_part(first_part + 32 * i / kCount + lane_ / kCount);
      addresses_[i] = row(i % kRows) + (group >> packing) * column_stride + group % (1u << packing);
      if constexpr (kAimsAhead) asm volatile("" : "+l"(addresses_[i]));  // now, and not after a wait
    }
  }

  __device__ __forceinline__ void load(Element element) {
    with_bits_type(element, [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) bits_[i] = __ldcg(reinterpret_cast<const Bits*>(addresses_[i]));
    });
  }

  __device__ __forceinline__ void store(Element element, bool as_ones, float* to) {
    if (element != Element::kFloat32) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) bits_[i] = __float_as_uint(bits_to_float(bits_[i], element));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = 32 * i + lane_;
      if (32 * i + 32 <= kCount * kParts || index < kCount * kParts)
        to[index + 32 * i / kCount * (kPitch - kCount)] = as_ones ? 1.0f : __uint_as_float(bits_[i]);
    }
  }

 private:
  const unsigned lane_ = recomputed_from(lane_index()) & 31;
  const char* addresses_[kLoads];
  uint32_t bits_[kLoads];
};

// A tile's token scales. Dead rows get some other row's, or zeros.
template <class T>
class TokenScales {
  static constexpr int kParts = T::kChunkBlocks * T::kParts;
  static constexpr int kBatch = least(256 / T::kTokens, kParts);  // what fits the registers

  static constexpr int kPitch = T::kTokenScalePitch;

  // Columns of fp32, as the quantizers lay them out, are copied by TMA or with next to no arithmetic.
  enum class Way { kAny, kColumns, kTma, kOne };

 public:
  using Carrier = ScaleCarrier<T::kTokens, kBatch, kPitch>;
  static constexpr bool kFew = T::kTokens < 64 && !T::kQuantizes;  // one Carrier then takes a chunk's

  __device__ __forceinline__ TokenScales(const Arguments& args, const Tile& tile) : args_(args) {
    if (T::kTokens >= 64 && args.has_one_token_scale) way_ = Way::kOne;
    if (T::kTokens < 64 || T::kQuantizes || !args.has_scale_columns) return;
    if (args.has_a_scales_map &&
        (kPitch > T::kTokens || args.params.shape.routing != Routing::kGrouped || tile.row % 4 == 0)) {
      way_ = Way::kTma;
    } else if (args.params.shape.m - tile.row >= T::kTokens) {
      way_ = Way::kColumns;
    }
  }

  // What `copy` leaves to TMA, which counts it on the barrier.
  __device__ __forceinline__ int bytes_in_flight() const {
    return way_ == Way::kTma ? kParts * kPitch * sizeof(float) : 0;
  }

  __device__ __forceinline__ void copy(const TensorMaps& maps, const Tile& tile, int first_part, float* to,
                                       Barrier& full) const {
    if (__builtin_expect(way_ == Way::kTma, 1)) {
      if (cute::elect_one_sync()) {
        load_box(maps.a_scales, full, kKeepInL2, to, tile.row - scales_before<T>(args_, tile), first_part,
                 token_batch(args_, tile));
      }
      return;
    }
    if (way_ == Way::kColumns) return copy_columns(tile, first_part, to);
    const Element element = args_.params.a_scales.element;
    if (way_ == Way::kOne) {
      const float scale =
          load_float</*kPastL1=*/true>(args_.params.a_scales.row(token_batch(args_, tile), 0), element);
#pragma unroll
      for (int i = 0; i < kParts * kPitch; i += 128) {
        if (i + 128 <= kParts * kPitch || i + 4 * lane_index() < kParts * kPitch)
          reinterpret_cast<float4*>(to + i)[lane_index()] = {scale, scale, scale, scale};
      }
      return;
    }
#pragma unroll 1
    for (int part = 0; part < kParts; part += kBatch) {
      Carrier carrier;
      aim(carrier, tile, first_part + part);
      carrier.load(element), carrier.store(element, false, to + part * kPitch);
    }
  }

  __device__ __forceinline__ void aim(Carrier& carrier, const Tile& tile, int first_part) const {
    const View& scales = args_.params.a_scales;
    const char* base = scales.row(token_batch(args_, tile), 0);
    const int first_row = recomputed_from(tile.row), last_row = tile.row_end - 1;
    carrier.aim(scales, args_.groups, first_part, [&](int i) {
      return base + uint64_t{unsigned(min(first_row + carrier.scale_of_row(i), last_row))} *
                        uint32_t(scales.row_stride);
    });
  }

 private:
  __device__ __forceinline__ void copy_columns(const Tile& tile, int first_part, float* to) const {
    constexpr int kLoads = T::kTokens / 32, kBatch = least(512 / T::kTokens, kParts);
    const View& scales = args_.params.a_scales;
    const char* first =
        scales.row(token_batch(args_, tile), 0) + 4 * int64_t{recomputed_from(tile.row) + lane_index()};
    const uint64_t column_stride = uint32_t(scales.column_stride);
#pragma unroll 1
    for (int part = 0; part < kParts; part += kBatch) {
      float values[kBatch * kLoads];
#pragma unroll
      for (int i = 0; i < kBatch * kLoads; ++i) {
        const unsigned group = min(first_part + part + i / kLoads, args_.groups.last);
        values[i] = __ldcg(reinterpret_cast<const float*>(first + group * column_stride) + i % kLoads * 32);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kLoads; ++i)
        to[(part + i / kLoads) * kPitch + i % kLoads * 32 + lane_index()] = values[i];
    }
  }

  const Arguments& args_;
  Way way_ = Way::kAny;
};

// Those of a tile's slice of the M tail. Dead rows get some other row's.
template <class T>
class MTailScales {
 public:
  __device__ __forceinline__ void load(const Arguments& args, const Tile& tile, int first_block) {
    const View& scales = args.params.a_scales;
    const MTailSlice slice = m_tail_slice<T>(args, tile.row);
    const unsigned row = slice.row + clamped(slice.rows - 1, 0, carrier_.scale_of_row(0));
    carrier_.aim(scales, args.groups, first_block,
                 [&](int) { return scales.data + uint64_t{row} * uint32_t(scales.row_stride); });
    carrier_.load(scales.element);
  }
  __device__ __forceinline__ void store(const Arguments& args, float* to) {
    carrier_.store(args.params.a_scales.element, false, to);
  }

 private:
  ScaleCarrier<kMTailRows, T::kChunkBlocks> carrier_;
};

// What the epilogue needs for each of the tile's columns.
template <class T>
__device__ __forceinline__ void load_columns(const Arguments& args, const Tile& tile, int slot) {
  const Shared<T> shared{args.layout};
  const GemmParams& params = args.params;
  wait_for_inputs(args);
  // All loads are issued before any is used.
  const auto copy = [&](Element element, float* to, auto address_of_column) {
    uint32_t bits[ceil_div(T::kWeights, 32)];
    const int first = recomputed_from(lane_index());
    with_bits_type(element, [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; 32 * i < T::kWeights; ++i) {
        const int column = min(tile.column + first + 32 * i, params.shape.n - 1);
        bits[i] = __ldcg(reinterpret_cast<const Bits*>(address_of_column(column)));
      }
    });
#pragma unroll
    for (int i = 0; 32 * i < T::kWeights; ++i) {
      if (first + 32 * i < T::kWeights) to[first + 32 * i] = bits_to_float(bits[i], element);
    }
  };
  if (params.bias.data != nullptr)
    copy(params.bias.element, shared.bias(slot),
         [&](int column) { return params.bias.at(tile.batch, 0, column); });
  if (args.scales_columns) {
    copy(params.w_scales.element, shared.column_scales(slot),
         [&](int column) { return params.w_scales.row(tile.batch, args.block_n.divide(column)); });
  }
  warp_arrive(control_block().columns_full[slot]);
}

// Until the streaming quantizer has made the tile's tokens for a chunk.
template <class T>
__device__ __forceinline__ void wait_for_tokens(const Arguments& args, const Tile& tile, int first_block) {
  constexpr int kDown = ceil_div(T::kTokens, kPieceRows);
  static_assert(kDown * T::kChunkBlocks <= 32);
  const uint32_t* flag = args.params.token_flags +
                         args.stream.flag_of({int(unsigned(tile.row) / kPieceRows) + lane_index() % kDown,
                                              first_block + lane_index() / kDown % T::kChunkBlocks});
  while (!__all_sync(~0u, load_acquire(flag))) __nanosleep(100);
  fence_for_tma_loads();
}

// The warps take chunks in turn. Chunks are freed in order, so neither can mistake a phase.
template <class T>
__device__ __forceinline__ void load_scales(const Arguments& args, const TensorMaps& maps,
                                            const ClusterRole& role, int warp) {
  using WeightCarrier = ScaleCarrier<T::kWeightScaleSlots, T::kChunkBlocks * T::kParts>;
  const Shared<T> shared{args.layout};
  const GemmParams& params = args.params;
  Control& control = control_block();
  arrive_in_cluster(args);
  Tile tile = first_tile<T>(args, role);
  bool met = false, in_cluster = !args.has_cluster;
  const auto meet = [&] {
    if (!met) warp == 0 ? meet_set_up_warps<kFirstScaleWarp>() : meet_set_up_warps<kSecondScaleWarp>();
    met = true;
  };
  // After the first chunk, and before any wait for another warp: racecheck holds them all until this.
  const auto join_cluster = [&] {
    if (!in_cluster) meet_cluster(args);
    in_cluster = true;
  };
  Cursor chunk, slot;
  int stale_slots = kChunkSlots, until_trigger = args.trigger_chunk;
  for (bool my_turn = warp == 0, first = args.has_first_wave;; slot.advance(kTileSlots), first = false) {
    if (!first) {
      meet(), join_cluster();
      slot.wait_full(control.tile_full);
      tile = control.tiles[slot.index];
      if (!tile.exists()) break;
    }
    const TokenScales<T> tokens(args, tile);
    // Constant scales fill a chunk only once, and a later tile may have a slice.
    const bool loads_tail_scales =
        T::kMTail && (args.has_constant_scales || m_tail_slice<T>(args, tile.row).rows > 0);
    const char* weight_rows[WeightCarrier::kRows];
#pragma unroll
    for (int i = 0; i < WeightCarrier::kRows; ++i) {
      const int row = min(scaled_row<T>(args, tile, WeightCarrier::scale_of_row(i)), params.shape.n - 1);
      weight_rows[i] = params.w_scales.row(tile.batch, args.block_n.divide(row));
    }
    // With one group along K, a slot that has had a chunk of this tile holds what the next one would bring.
    if (!args.has_constant_scales) stale_slots = kChunkSlots;

#pragma unroll 1
    for (int block = role.blocks.begin; block < role.blocks.end; block += T::kChunkBlocks) {
      if (my_turn) {
        Barrier& full = control.chunk_full[chunk.index];
        float *to_tokens = shared.token_scales(chunk.index), *to_weights = shared.weight_scales(chunk.index);
        WeightCarrier weights;
        typename TokenScales<T>::Carrier few;
        const auto aim_weights = [&] {
          weights.aim(params.w_scales, args.groups, block * T::kParts, [&](int i) { return weight_rows[i]; });
        };
        if constexpr (WeightCarrier::kAimsAhead) aim_weights();
        if constexpr (TokenScales<T>::kFew) tokens.aim(few, tile, block * T::kParts);
        meet();
        chunk.wait_free(control.chunk_free);
        if (T::kMayStream && params.token_flags != nullptr) {
          wait_for_tokens<T>(args, tile, block);
          warp_arrive(control.chunk_made[chunk.index]);
        } else {
          wait_for_previous_kernel();
        }
        if (until_trigger == 0) let_next_kernel_start();
        if (args.groups.last > 0 || stale_slots > 0) {
          if constexpr (!WeightCarrier::kAimsAhead) aim_weights();
          weights.load(params.w_scales.element);
          MTailScales<T> m_tail;
          if (loads_tail_scales) m_tail.load(args, tile, block);
          if constexpr (TokenScales<T>::kFew) {
            few.load(params.a_scales.element), few.store(params.a_scales.element, false, to_tokens);
          } else if constexpr (!T::kQuantizes) {
            const bool in_first_lap = first && stale_slots > 0 && tokens.bytes_in_flight() > 0;
            if (!in_first_lap) tokens.copy(maps, tile, block * T::kParts, to_tokens, full);
          }
          weights.store(params.w_scales.element, args.scales_columns, to_weights);
          if (loads_tail_scales) m_tail.store(args, shared.m_tail_scales(chunk.index));
        }
        __syncwarp();
        if (lane_index() == 0) full.arrive_and_expect_tx(tokens.bytes_in_flight());
      }
      join_cluster();
      my_turn = !my_turn, stale_slots = max(stale_slots - 1, 0), --until_trigger;
      chunk.advance(kChunkSlots);
    }
    meet();
    if (warp == 1 && args.has_columns) load_columns<T>(args, tile, slot.index);
    warp_arrive(control.tile_free[slot.index]);
  }
}

}  // namespace fp8blk::sm90::fp8
