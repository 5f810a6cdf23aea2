// A part's loading warp.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/mxfp4_gemm/decode/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::decode {

// One thread calls. An SM's loads come back in about their order, even those that hit L2, so only a *window*
// of K blocks is on its way at a time. The stages beyond that keep memory busy until the math has caught up.
template <class T>
__device__ __forceinline__ void fill_stages(const Arguments& args, const Part<T>& part) {
  Barrier *full = control_block().stage_full[part.index], *free = control_block().stage_free[part.index];
  const uint64_t hint = gridDim.z > 1 ? kKeepInL2 : kDropFromL2;
  const char* scales =
      args.token_scales + uint64_t{args.scale_stride} * uint32_t(part.first_block) + 4 * part.row;
  wait_for_previous_kernel();
  Cursor stage, oldest;
#pragma unroll 1
  for (int block = 0; block < part.blocks; ++block, stage.advance(args.stages), scales += args.scale_stride) {
    if (block >= args.window) oldest.wait_full(full), oldest.advance(args.stages);
    if (block >= args.stages) stage.wait_free(free);
    char* tokens = part.stages + stage.index * args.layout.stage_bytes;
    load_box(args.token_map, full[stage.index], kKeepInL2, tokens, (part.first_block + block) * kBlockK,
             part.row);
    cute::SM90_BULK_COPY_G2S::copy(scales, reinterpret_cast<uint64_t*>(full + stage.index),
                                   part.scales + block * T::kScales, 4 * T::kScales);
    load_box(args.weight_map, full[stage.index], hint, tokens + T::kTokens * kBlockK,
             (part.first_block + block) * kWeightBlockBytes, part.column);
    full[stage.index].arrive_and_expect_tx(args.loaded_bytes);
  }
}

}  // namespace fp8blk::sm90::mxfp4::decode
