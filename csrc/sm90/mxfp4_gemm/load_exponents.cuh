// The two exponent warps. Each turns the exponents of one half of a tile into chunks.
#pragma once

#include "sm90/mxfp4_gemm/shared_memory.cuh"
#include "sm90/mxfp4_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp4 {

// Also brings the next chunks' exponents into L2.
template <class Piece>
__device__ __forceinline__ uint32_t load_piece(const char* address) {
  uint32_t bits;
  if constexpr (sizeof(Piece) == 4)
    asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  if constexpr (sizeof(Piece) == 2)
    asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  if constexpr (sizeof(Piece) == 1)
    asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(bits) : "l"(address));
  return bits;
}

// Eight lanes take one K block of the chunk. Past the end of the weights or of a row they repeat its last
// exponents, which then scale zeros.
template <class T, class Piece>
__device__ __forceinline__ void fill_chunk(const Phase& phase, const Item& item, int half, int first_block,
                                           Cursor slot) {
  constexpr int kBytes = sizeof(Piece), kPieces = 4 / kBytes,
                kLoads = T::kFeedRegisters < 48 || kBytes == 1 ? 8 : 16;
  constexpr int kRowsAtOnce = least(T::kHalfRows, 8 * kLoads / kPieces);
  auto& shared = T::shared();
  auto& chunk = shared.chunks[slot.index];
  const View& exponents = phase.exponents;
  const int block = lane_index() / 8, first_row = item.column + half * phase.half_step + lane_index() % 8;
  const char* columns[kPieces];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    const int group =
        min(4 * min(first_block + block, phase.blocks - 1) + piece * kBytes, phase.groups - kBytes);
    columns[piece] =
        exponents.row(item.weight_batch, 0) + (kBytes > 1 ? group : exponents.scale_offset(group));
  }
  uint32_t bits = 0;
#pragma unroll 1
  for (int top = 0; top < T::kHalfRows; top += kRowsAtOnce) {
    uint32_t pieces[kRowsAtOnce / 8][kPieces];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce / 8; ++i) {
      const uint32_t row = min(first_row + top + 8 * i, phase.n - 1);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        pieces[i][piece] = load_piece<Piece>(columns[piece] + uint64_t{row} * uint32_t(exponents.row_stride));
    }
    if (top == 0) slot.wait_free(shared.chunk_free);
    const int tile_row = half * T::kHalfRows + top + lane_index() % 8;
    uint8_t* references = references_of<T>(item) + tile_row;
    if (!T::kFineGroups && first_block == item.first_block && block == 0) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce / 8; ++i) references[8 * i] = reference_for(pieces[i][0] & 0xFF);
    }
    __syncwarp();
    uint32_t words[kRowsAtOnce / 8];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce / 8; ++i) {
      words[i] = 0;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) words[i] += pieces[i][piece] << 8 * kBytes * piece;
      if (!T::kFineGroups) words[i] = drops_below(references[8 * i], words[i]);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce / 8; ++i) {
      chunk.exponents[block][tile_row + 8 * i] = words[i];
      bits |= drop_bits(words[i]);
      const bool may_end_slab = (8 * i + 8) % least(kRowsAtOnce, kSlabRows) == 0;
      if (!T::kFineGroups && may_end_slab && (top + 8 * i + 8) % kSlabRows == 0)
        chunk.strays[(tile_row + 8 * i) / kSlabRows] = __ballot_sync(~0u, exceeds_drops(bits)), bits = 0;
    }
  }
  warp_arrive(shared.chunk_full[slot.index]);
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
#pragma unroll 1
    for (int block = item.first_block, end = block + item.blocks; block < end; block += kChunkBlocks) {
      if (phase.exponent_bytes == 4) {
        fill_chunk<T, uint32_t>(phase, item, half, block, slot);
      } else if (phase.exponent_bytes == 2) {
        fill_chunk<T, uint16_t>(phase, item, half, block, slot);
      } else {
        fill_chunk<T, uint8_t>(phase, item, half, block, slot);
      }
      slot.advance(kChunkSlots);
    }
  });
}

}  // namespace fp8blk::sm90::mxfp4
