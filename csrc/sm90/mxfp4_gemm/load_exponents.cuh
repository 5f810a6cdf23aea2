// The two exponent warps. Each turns the exponents of one half of a tile into chunks.
#pragma once

#include "sm90/mxfp4_gemm/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4 {

// Eight lanes take one K block of the chunk.
template <class T, class Piece>
__device__ __forceinline__ void fill_chunk(const Phase& phase, const Item& item, int half, int first_block,
                                           Cursor slot, bool must_stray) {
  using Column = ExponentColumn<Piece>;
  constexpr int kLoads = T::kFeedRegisters < 48 || sizeof(Piece) == 1 ? 8 : 16;
  constexpr int kRowsAtOnce = least(T::kHalfRows, 8 * kLoads / Column::kPieces);
  auto& shared = T::shared();
  auto& chunk = shared.chunks[slot.index];
  const int block = lane_index() / 8, first_row = item.column + half * phase.half_step + lane_index() % 8;
  const Column column(phase.exponents, first_block + block);
  uint32_t bits = 0;
#pragma unroll 1
  for (int top = 0; top < T::kHalfRows; top += kRowsAtOnce) {
    ExponentWord loaded[kRowsAtOnce / 8];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce / 8; ++i)
      loaded[i] = column.load(exponent_row(phase.exponents, first_row + top + 8 * i, item.weight_batch));
    if (top == 0) slot.wait_free(shared.chunk_free);
    const int tile_row = half * T::kHalfRows + top + lane_index() % 8;
    uint8_t* references = references_of<T>(item) + tile_row;
    if (!T::kFineGroups && first_block == item.first_block && block == 0) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce / 8; ++i) references[8 * i] = reference_for(loaded[i].low & 0xFF);
    }
    __syncwarp();
    uint32_t words[kRowsAtOnce / 8];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce / 8; ++i) {
      words[i] = loaded[i].joined();
      if (!T::kFineGroups) words[i] = drops_below(references[8 * i], words[i]);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce / 8; ++i) {
      chunk.exponents[block][tile_row + 8 * i] = words[i];
      bits |= drop_bits(words[i]);
      const bool may_end_slab = (8 * i + 8) % least(kRowsAtOnce, kSlabRows) == 0;
      if (!T::kFineGroups && may_end_slab && (top + 8 * i + 8) % kSlabRows == 0)
        chunk.strays[(tile_row + 8 * i) / kSlabRows] = __ballot_sync(~0u, must_stray || exceeds_drops(bits)),
                                          bits = 0;
    }
  }
  warp_arrive(shared.chunk_full[slot.index]);
}

// Whether the lane finds a token of the item whose given scales could make relative sums overflow.
template <class T>
__device__ __forceinline__ bool has_large_scales(const Phase& phase, const Item& item) {
  const View& largest = phase.tokens.largest_scales;
  if (largest.data == nullptr) return false;
  wait_for_previous_kernel();
  bool found = false;
#pragma unroll
  for (int i = 0; i < T::kTokens; i += 32) {
    const char* from = largest.row(item.token_batch, item.row + min(i + lane_index(), item.rows - 1));
    found |= *reinterpret_cast<const float*>(from) > kLargestRelativeScale;
  }
  return found;
}

template <class T>
__device__ __forceinline__ void load_exponents(const Arguments& args, int half) {
  if (T::kServesExperts && args.has_experts()) {
    wait_for_previous_kernel();
  } else {
    __threadfence();  // as the wait would, drops what L1 holds of old exponents
  }
  Cursor slot;
  for_each_item<T>(args, [&](const Item& item, const Phase& phase) {
    const bool must_stray = has_large_scales<T>(phase, item);
#pragma unroll 1
    for (int block = item.first_block, end = block + item.blocks; block < end; block += kChunkBlocks) {
      with_piece_type(phase.exponents, [&]<class Piece>(Piece) {
        fill_chunk<T, Piece>(phase, item, half, block, slot, must_stray);
      });
      slot.advance(kChunkSlots);
    }
  });
}

}  // namespace fp8blk::sm90::mxfp4
