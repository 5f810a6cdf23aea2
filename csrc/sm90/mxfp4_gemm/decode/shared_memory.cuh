// The arguments and buffers of the MXFP4 kernel for few rows (see kernel.cuh).
#pragma once

#include <cuda.h>

#include "common/launch.cuh"
#include "sm90/mxfp4_gemm/cluster.cuh"
#include "sm90/mxfp4_gemm/decode/gemm.h"
#include "sm90/mxfp4_gemm/exponents.cuh"
#include "sm90/mxfp4_gemm/slab.cuh"

namespace fp8blk::sm90::mxfp4::decode {

// Each line of 64 bytes costs a miss in the constant cache, so what every call needs stands together, in the
// order of its use. The grid is splits x tiles across x tiles down.
struct Arguments {
  int slabs, parts, splits, stages;
  int m, n, k;
  int least_blocks, longer_pieces;  // the first pieces of K have one more block
  int part_blocks;
  int stage_bytes;        // that come with a stage
  uint32_t part_numbers;  // a byte for each warpgroup
  bool shifts_scales;
  bool stores_pairs;  // two neighbouring results make an aligned word
  Layout layout;
  const char* token_scales;
  int64_t scale_stride;  // from one K block to the next
  Exponents exponents;
  const float* largest_scales;
  Divisor by_splits;
  View out, bias;
  CUtensorMap weight_map, token_map;
};

template <int kIndex>
struct Traits {
  static constexpr Variant kVariant = kVariants[kIndex];
  static constexpr int kTokens = kVariant.tokens, kScales = kVariant.scales();
  static constexpr int kMathWarps = 4 * kVariant.warpgroups, kThreads = 32 * (kMathWarps + kMostParts);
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

// One part of a CTA's tile, and its share of each buffer.
template <class T>
struct Part {
  __device__ __forceinline__ Part(const Arguments& args, int index) : index(index) {
    piece = blockIdx.x * args.parts + index;
    column = blockIdx.y * args.slabs * kSlabRows;
    row = blockIdx.z * T::kTokens, rows = min(args.m - row, T::kTokens);
    first_block = piece * args.least_blocks + min(piece, args.longer_pieces);
    blocks = args.least_blocks + (piece < args.longer_pieces);
    const int first_stage = index * args.stages;
    weight_bytes = args.slabs * kSlabRows * kWeightBlockBytes;
    weights = shared_bytes + args.layout.weights + first_stage * weight_bytes;
    tokens = shared_bytes + kControlBytes + first_stage * T::kTokens * kBlockK;
    scales =
        reinterpret_cast<float*>(shared_bytes + args.layout.scales) + index * args.part_blocks * T::kScales;
  }

  int index;
  int piece;  // its number among all of the tile's parts
  int column, row, rows;
  int first_block, blocks;
  int weight_bytes;  // in a stage
  char *weights, *tokens;
  float* scales;  // for all of its K blocks, in the order of scale_place()
};

// Which of its warp's 16 weights is a thread's weight i. The two are neighbours, and so are their results.
// Every other quad has them the other way round, which keeps their loads in different banks.
__device__ __forceinline__ int own_weight(int i) { return lane_index() / 4 * 2 + (lane_index() / 4 % 2 ^ i); }

}  // namespace fp8blk::sm90::mxfp4::decode
