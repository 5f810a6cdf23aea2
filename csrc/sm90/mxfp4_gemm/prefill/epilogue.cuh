// Takes a tile's sums to global memory: from the registers, or through shared memory and the storing warp.
#pragma once

#include "quantize/strip.cuh"
#include "sm90/mxfp4_gemm/prefill/mainloop.cuh"

namespace fp8blk::sm90::mxfp4::prefill {

constexpr int kThreadRows = 4;

__device__ __forceinline__ int row_offset(int row) { return row / 2 * 2 * kSlabRows + row % 2 * 8; }

// A thread has a strip of neighbouring weights in each of its rows and each half of the tile.
__device__ __forceinline__ float& sum_at(Sums& sums, int row, int half, int i) {
  return sums[row / 2][half * 2 * kStrip + i / 2 * 4 + row % 2 * 2 + i % 2];
}

__device__ __forceinline__ void copy_strip(Strip& strip, Sums& sums, int row, int half) {
#pragma unroll
  for (int i = 0; i < kStrip; ++i) strip[i] = sum_at(sums, row, half, i);
}

__device__ __forceinline__ int strip_column(const Item& item, int half) {
  return own_column(item) + half * kHalfRows + lane_index() % 4 * kStrip;
}

// Each lane loads two of a half's values.
__device__ __forceinline__ void add_bias(const Arguments& args, const Item& item, const View& bias,
                                         Sums& sums) {
  float own[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = own_column(item) + i / 2 * kHalfRows + 2 * lane_index() + i % 2;
    own[i / 2][i % 2] = load_float(bias.at(item.batch, 0, min(column, args.n - 1)), bias.element);
  }
#pragma unroll
  for (int i = 0; i < 2 * kStrip; ++i) {
    const float value = __shfl_sync(~0u, own[i / kStrip][i % 2], lane_index() % 4 * 8 + i % kStrip / 2);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      float& sum = sum_at(sums, row, i / kStrip, i % kStrip);
      sum = __fadd_rn(sum, value);
    }
  }
}

// For any type and alignment.
__device__ __forceinline__ void store_from_registers(const Arguments& args, const Item& item, int warp,
                                                     Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2 * kThreadRows; ++i) {
    const int row = first_token(warp) + row_offset(i / 2), column = strip_column(item, i % 2);
    if (row >= item.rows) continue;
    Strip strip;
    copy_strip(strip, sums, i / 2, i % 2);
    char* to = args.out.at(token_batch(args, item), item.row + row, column);
    with_float_type(args.out.element, [&](auto element) {
      RawStrip<decltype(element)::value> raw;
      raw.round(strip), raw.store(to, args.n - column);
    });
  }
}

template <class T>
__device__ __forceinline__ uint4& staged_at(int half, int row, int piece) {
  return reinterpret_cast<uint4*>(T::shared().staged[half][row])[piece ^ row % 8];
}

template <class T, Element kElement>
__device__ __forceinline__ void stage_tile(int warp, int rows, Sums& sums) {
#pragma unroll
  for (int i = 0; i < 2 * kThreadRows; ++i) {
    if (i % 4 == 0 && 16 * warp + row_offset(i / 2) >= rows) break;
    Strip strip;
    copy_strip(strip, sums, i / 2, i % 2);
    RawStrip<kElement> raw;
    raw.round(strip);
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      const uint32_t* words = raw.words + 4 * piece;
      (&staged_at<T>(i % 2, first_token(warp), lane_index() % 4 * 2 + piece))[8 * row_offset(i / 2)] = {
          words[0], words[1], words[2], words[3]};
    }
  }
}

// The storing warp.
template <class T>
__device__ __forceinline__ void store_staged_tiles(const Arguments& args) {
  auto& shared = T::shared();
  uint32_t phase = 0;
  for_each_item<T>([&](const Item& item) {
    const int column = uniform(own_column(item)), batch = uniform(token_batch(args, item));
    const int first_row = uniform(item.row), rows = uniform(item.rows), boxed = rows - rows % kStoreRows;
    wait(shared.staged_full, phase), phase ^= 1;
#pragma unroll 1
    for (int row = boxed + lane_index() / 16; row < rows; row += 2) {
      const int piece = lane_index() % 16;
      if (column + 8 * piece < args.n) {
        *reinterpret_cast<uint4*>(args.out.row(batch, first_row + row) + (column + 8 * piece) * 2) =
            staged_at<T>(piece / 8, row, piece % 8);
      }
    }
    __syncwarp();
    if (cute::elect_one_sync()) {
#pragma unroll 1
      for (int row = 0; row < boxed; row += kStoreRows) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          cute::SM90_TMA_STORE_3D::copy(&args.out_map, shared.staged[half][row], column + half * kHalfRows,
                                        first_row + row, batch);
        }
      }
      cute::tma_store_arrive(), cute::tma_store_wait<0>();
    }
    warp_arrive(shared.staged_free);
  });
}

}  // namespace fp8blk::sm90::mxfp4::prefill
