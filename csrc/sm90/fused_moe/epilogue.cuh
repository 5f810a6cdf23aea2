// What the fused experts' math warps do with a staged tile. Their arithmetic is that of swiglu_quantize, bit
// for bit.
#pragma once

#include "quantize/activation.cuh"
#include "quantize/bias.cuh"
#include "quantize/encode.cuh"
#include "sm90/fused_moe/shared_memory.cuh"

namespace fp8blk::sm90::fused_moe {

// A team of lanes makes one K block of a row of the second product's tokens.
constexpr int kTeamLanes = kBlockK / kStrip, kTeamsInWarp = 32 / kTeamLanes,
              kTeams = kMathWarps * kTeamsInWarp;

// The activations of a slot from `column` on, whose inputs are staged at `from`. Zeros past the row's end.
__device__ __forceinline__ void activate_staged(const Arguments& args, const char* from, int expert,
                                                unsigned slot, int column, Strip& gate) {
  const Layer& layer = args.layer;
  const int columns = args.phases[kDown].k;
  const bool is_gated = layer.activation.is_gated();
  Strip up;
  const auto load = [&]<Element kElement>(RawStrip<kElement> raw) {
    raw.load_aligned(from), raw.to_floats(gate);
    raw.load_aligned(from + (is_gated ? 2 * kHalfRows : 0)), raw.to_floats(up);
  };
  layer.x.element == Element::kBFloat16 ? load(RawStrip<Element::kBFloat16>{})
                                        : load(RawStrip<Element::kFloat16>{});
  if (layer.weight_on_input) {
    const Slots& slots = layer.slots;
    const float factor =
        load_float(slots.weights.at(0, slot / slots.top_k, slot % slots.top_k), slots.weights.element);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) gate[i] = __fmul_rn(gate[i], factor), up[i] = __fmul_rn(up[i], factor);
  }
  if (layer.up_bias.data != nullptr && column < columns) {
    add_bias(gate, layer.up_bias, expert, column);
    if (is_gated) add_bias(up, layer.up_bias, expert, columns + column);
  }
  if (layer.activation.is_plain_swiglu()) {
#pragma unroll
    for (int i = 0; i < kStrip; ++i) gate[i] = plain_swiglu(gate[i], up[i]);
  } else {
    activate(gate, up, layer.activation);
  }
  if (column >= columns) {
#pragma unroll
    for (float& value : gate) value = 0;
  }
}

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
      activate_staged(args, staged_tile(args) + row * kStagedPitch + 2 * (half * kHalfRows + strip * kStrip),
                      item.expert, slot, block * kBlockK + strip * kStrip, values);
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
