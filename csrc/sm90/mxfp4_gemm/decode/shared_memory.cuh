// The arguments and buffers of the MXFP4 kernel for few rows (see kernel.cuh).
#pragma once

#include <cuda.h>

#include "common/launch.cuh"
#include "sm90/mxfp4_gemm/cluster.cuh"
#include "sm90/mxfp4_gemm/decode/gemm.h"
#include "sm90/mxfp4_gemm/exponents.cuh"
#include "sm90/mxfp4_gemm/prepare.h"
#include "sm90/mxfp4_gemm/slab.cuh"

namespace fp8blk::sm90::mxfp4::decode {

// Each line of 64 bytes costs a miss in the constant cache, so what every call needs stands together, in the
// order of its use. The grid is splits x tiles across x tiles down.
struct Arguments {
  int slabs, parts, splits, m;
  Pieces pieces;
  uint32_t part_numbers;  // a byte for each math warpgroup
  Layout layout;
  int stages, window;
  int loaded_bytes;       // that come with a stage
  uint32_t scale_stride;  // from one K block to the next
  const char* token_scales;
  Exponents exponents;
  int n;
  Divisor by_splits, by_parts;
  int inbox_rows;  // of a warp
  bool shifts_scales;
  bool stores_words;  // four neighbouring results make two aligned words
  bool stores_from_registers;
  const float* largest_scales;
  View out, bias;
  CUtensorMap weight_map, token_map;
};

template <int kIndex>
struct Traits {
  static constexpr Variant kVariant = kVariants[kIndex];
  static constexpr int kTokens = kVariant.tokens, kScales = kVariant.scales();
  static constexpr int kRegisters = kVariant.registers, kMathRegisters = kVariant.math_registers;
  static constexpr int kFeedRegisters = kRegisters - (kMathRegisters - kRegisters) * kVariant.warpgroups;
  static constexpr bool kMovesRegisters = kMathRegisters > kRegisters;
};

struct Control {
  Barrier stage_full[kMostParts][kMostStages], stage_free[kMostParts][kMostStages];
  Barrier inbox_full;
  int sink;
};
static_assert(sizeof(Control) <= kControlBytes);

__device__ __forceinline__ Control& control_block() { return *reinterpret_cast<Control*>(shared_bytes); }

// Named barriers, besides those of the warpgroups.
constexpr int kSetUpBarrier = 0, kMathBarrier = 1, kFirstPartBarrier = kFirstWarpgroupBarrier + 4;

__device__ __forceinline__ void meet(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The shuffle makes ptxas keep the address in a register, instead of working it out again at each use.
__device__ __forceinline__ uint32_t kept_address(const void* place) {
  return __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(place), lane_index());
}

template <class Value>
__device__ __forceinline__ Value& shared_at(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// One part of a CTA's tile, and its share of each buffer.
template <class T>
struct Part {
  __device__ __forceinline__ Part(const Arguments& args, int index) : index(index) {
    column = blockIdx.y * args.slabs * kSlabRows;
    row = blockIdx.z * T::kTokens, rows = min(args.m - row, T::kTokens);
    const int piece = index * args.splits + blockIdx.x;  // which spreads the longer ones over the CTAs
    first_block = args.pieces.first_block(piece), blocks = args.pieces.blocks(piece);
    stages = shared_bytes + kControlBytes + index * args.layout.part_bytes;
    scales = reinterpret_cast<float*>(stages + args.layout.scales);
  }

  int index;
  int column, row, rows;
  int first_block, blocks;
  char* stages;   // each has a K block's tokens, and then its weights
  float* scales;  // for all of its K blocks, in the order of scale_place()
};

// A math warp. Its *band* is its 16 weights, counted within the tile.
template <class T>
struct MathWarp {
  __device__ __forceinline__ MathWarp(const Arguments& args, int index)
      : index(index),
        part(args, args.part_numbers >> (index & 12) * 2 & 0xFF),
        band(index - 4 * args.slabs * part.index) {}

  unsigned index;
  Part<T> part;
  unsigned band;
};

// Which of its warp's 16 weights is a thread's weight i. The two are neighbours, and so are their results.
// Every other quad has them the other way round, which keeps their loads in different banks.
__device__ __forceinline__ int own_weight(int i) { return lane_index() / 4 * 2 + (lane_index() / 4 % 2 ^ i); }

}  // namespace fp8blk::sm90::mxfp4::decode
