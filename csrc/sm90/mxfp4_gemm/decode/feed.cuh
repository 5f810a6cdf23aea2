// A part's loading warp.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/mxfp4_gemm/decode/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::decode {

// One thread calls. Behind prepare.cu the weights are final before the wait.
template <class T>
__device__ __forceinline__ void fill_stages(const Arguments& args, const Part<T>& part) {
  Barrier *full = control_block().stage_full[part.index], *free = control_block().stage_free[part.index];
  const int first_lap = min(args.stages, part.blocks);
  const uint64_t hint = gridDim.z > 1 ? kKeepInL2 : kDropFromL2;
  const auto load_weights = [&](int block, int stage) {
    load_box(args.weight_map, full[stage], hint, part.weights + stage * part.weight_bytes,
             (part.first_block + block) * kWeightBlockBytes, part.column);
    full[stage].arrive_and_expect_tx(args.stage_bytes);
  };
  const auto load_tokens = [&](int block, int stage) {
    load_box(args.token_map, full[stage], kKeepInL2, part.tokens + stage * T::kTokens * kBlockK,
             (part.first_block + block) * kBlockK, part.row);
    cute::SM90_BULK_COPY_G2S::copy(
        args.token_scales + (part.first_block + block) * args.scale_stride + 4 * part.row,
        reinterpret_cast<uint64_t*>(full + stage), part.scales + block * T::kScales, 4 * T::kScales);
  };
#pragma unroll 1
  for (int block = 0; block < first_lap; ++block) load_weights(block, block);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int block = 0; block < first_lap; ++block) load_tokens(block, block);
  Cursor stage;
#pragma unroll 1
  for (int block = first_lap; block < part.blocks; ++block, stage.advance(args.stages)) {
    wait(free[stage.index], stage.phase);
    load_weights(block, stage.index);
    load_tokens(block, stage.index);
  }
}

}  // namespace fp8blk::sm90::mxfp4::decode
