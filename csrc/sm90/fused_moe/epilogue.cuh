// What the fused experts' math warps do with a staged tile.
#pragma once

#include "moe/activate_slot.cuh"
#include "quantize/encode.cuh"
#include "sm90/fused_moe/shared_memory.cuh"

namespace fp8blk::sm90::fused_moe {

// A team of lanes makes one K block of a row of the second product's tokens.
constexpr int kTeamLanes = kBlockK / kStrip, kTeamsInWarp = 32 / kTeamLanes,
              kTeams = kMathWarps * kTeamsInWarp;

// Tells the gather warps of this many K blocks, over all rows. The whole warp calls.
__device__ __forceinline__ void publish(SlotGroup& slot_group, int blocks) {
  __syncwarp();
  if (blocks > 0 && lane_index() == 0)
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&slot_group.activated), "r"(blocks)
                 : "memory");
}

// A whole row's scale is the largest of its blocks' own. So the CTA that finishes a slot group's last tile
// makes all of its codes.
__device__ __forceinline__ void encode_if_last(const Arguments& args, const Item& item, int warp) {
  const Phase& down = args.phases[kDown];
  SlotGroup& slot_group = args.agenda->slot_group(item.slot_group);
  meet_math_warps();
  if (threadIdx.x == 0) {
    int earlier;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
                 : "=r"(earlier)
                 : "l"(&slot_group.unscaled)
                 : "memory");
    header().is_last = earlier == args.phases[kUp].tiles - 1;
  }
  meet_math_warps();
  if (!header().is_last) return;
  const int strip = lane_index() % kTeamLanes, count = item.rows * down.blocks;
  int stored = 0;
#pragma unroll 2
  for (int first = warp * kTeamsInWarp; first < count; first += kTeams) {
    const unsigned index = min(first + lane_index() / kTeamLanes, count - 1), row = index / down.blocks,
                   block = index - row * down.blocks, slot = item.slots[row];
    Strip values;
#pragma unroll
    for (int i = 0; i < kStrip; i += 4) {
      const float4 four = __ldcg(reinterpret_cast<const float4*>(args.unscaled.row(0, slot)) +
                                 (block * kBlockK + i * kTeamLanes) / 4 + strip);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
    // Other teams may be writing the largest over the others, which leaves it the largest.
    float* scales = reinterpret_cast<float*>(down.scales.row(0, slot));
    float scale = 0;
#pragma unroll 1
    for (int i = strip; i < down.blocks; i += kTeamLanes) scale = max_or_nan(scale, __ldcg(scales + i));
    scale = max_over_lanes(scale, kTeamLanes);
    reinterpret_cast<uint4*>(down.codes.row(0, slot))[block * kTeamLanes + strip] =
        encode_strip</*kTinyScales=*/false>(values, scale);
    if (strip == 0) scales[block] = scale;
    stored += min(count - first, kTeamsInWarp);
  }
  publish(slot_group, stored);
}

// A staged row makes one K block of the second product's tokens, or two if it has no gate.
template <int kParts, bool kPlainBlocks>
__device__ __forceinline__ void store_activations(const Arguments& args, const Item& item, int warp) {
  constexpr int kPartLanes = kTeamLanes / kParts;
  const Phase& down = args.phases[kDown];
  const bool waits_for_scale = !kPlainBlocks && kParts == 1 && args.unscaled.data != nullptr;
  const int strip = lane_index() % kTeamLanes, in_tile = args.layer.activation.is_gated() ? 1 : 2;
  int stored = 0;
#pragma unroll 1
  for (int half = 0, block = item.tile * in_tile; half < in_tile && block < down.blocks; ++half, ++block) {
#pragma unroll 1
    for (int top = warp * kTeamsInWarp; top < item.rows; top += kTeams) {
      const int row = top + lane_index() / kTeamLanes;
      const unsigned slot = item.slots[min(row, item.rows - 1)];
      Strip values;
      const char* gate = staged_tile(args) + row * kStagedPitch + 2 * (half * kHalfRows + strip * kStrip);
      activate_slot(args.layer, gate, gate + 2 * kHalfRows, item.expert, slot,
                    block * kBlockK + strip * kStrip, down.k, values);
      if (waits_for_scale && row < item.rows) {
#pragma unroll
        for (int i = 0; i < kStrip; i += 4)  // in an order that fills whole lines
          reinterpret_cast<float4*>(
              args.unscaled.row(0, slot))[(block * kBlockK + i * kTeamLanes) / 4 + strip] = {
              values[i], values[i + 1], values[i + 2], values[i + 3]};
      }
      const QuantizedStrip quantized = quantize_strip</*kTinyScales=*/false>(
          values, kParts == 1 ? kTeamLanes : args.group_lanes, kDefaultEps, args.layer.scale_format);
      if (row < item.rows) {
        if (!waits_for_scale)
          reinterpret_cast<uint4*>(down.codes.row(0, slot))[block * kTeamLanes + strip] = quantized.codes;
        if (strip % kPartLanes == 0)
          reinterpret_cast<float*>(down.scales.row(0, slot))[block * kParts + strip / kPartLanes] =
              quantized.scale;
      }
      stored += min(item.rows - top, kTeamsInWarp);
    }
  }
  if (waits_for_scale) return encode_if_last(args, item, warp);
  publish(args.agenda->slot_group(item.slot_group), stored);
}

__device__ __forceinline__ void store_products(const Arguments& args, const Item& item, int warp) {
  const int column = item.tile * 2 * kHalfRows + 8 * lane_index();
  if (column >= args.phases[kDown].n) return;
#pragma unroll 2
  for (int row = warp; row < item.rows; row += kMathWarps) {
    *reinterpret_cast<uint4*>(args.products.row(0, item.slots[row]) + 2 * column) =
        reinterpret_cast<const uint4*>(staged_tile(args) + row * kStagedPitch)[lane_index()];
  }
}

}  // namespace fp8blk::sm90::fused_moe
