// The compiled forms of the sm90 kernel for MXFP8, and the shared memory that each needs.
#pragma once

#include "sm90/common/hardware.h"

namespace fp8blk::sm90::mxfp8 {

constexpr int kGroup = 32;       // values of K that share a scale
constexpr int kStepK = 64;       // values of K in a box of bf16, and in a batch of wgmmas
constexpr int kChunkBlocks = 4;  // K blocks whose weight scales are loaded together, a word for each
constexpr int kMostStages = 16;
constexpr int kMostScaleSlots = 4;
constexpr int kBarrierBytes = 1024;  // keeps the stages aligned for the swizzle
constexpr int kScaleWarps = 3;
constexpr int kStreamWarps = 2;  // of those, if the plan streams the tokens

// Where the operands become bf16. The one that does so in registers fills wgmma's 64-row side.
enum class Form {
  kTokenPass,   // weights in registers; tokens in a pass of their own
  kQuantizing,  // weights in registers; bf16 tokens in shared memory, by one more warpgroup
  kWeightPass,  // bf16 tokens in registers; weights in a pass, which is the shorter one if they are fewer
};

struct Variant {
  Form form;
  int columns;        // that a warpgroup multiplies by its rows
  int math_groups;    // warpgroups that multiply, each with 64 rows
  bool loads_ahead;   // they read a step's rows before they multiply the last ones, which ties up a stage
  double block_time;  // microseconds for a K block
  int math_registers;
  int quantizer_registers = 0;

  constexpr bool has_weight_pass() const { return form == Form::kWeightPass; }
  constexpr bool quantizes() const { return form != Form::kTokenPass; }
  constexpr int tokens() const { return has_weight_pass() ? 64 * math_groups : columns; }
  constexpr int weights() const { return has_weight_pass() ? columns : 64 * math_groups; }
  constexpr int weight_bytes() const { return has_weight_pass() ? 2 : 1; }  // of one value in a stage
  // In the others the scale warps have no time to spare.
  constexpr bool can_stream() const { return form == Form::kTokenPass && columns > 128 && !loads_ahead; }

  constexpr int feed_registers() const { return can_stream() ? 56 : 40; }
  constexpr int warpgroups() const { return math_groups + 1 + (form == Form::kQuantizing); }
  constexpr int threads() const { return 128 * warpgroups(); }
  constexpr int launch_registers() const {
    const int all = math_groups * math_registers + feed_registers() + quantizer_registers;
    return round_up(ceil_div(all, warpgroups()), 8);
  }
  constexpr bool can_share_sm() const { return launch_registers() * threads() <= 32768; }
  constexpr bool can_split() const { return columns <= 128 && !has_weight_pass(); }
  // Few tokens go straight from the registers, and so do few weights.
  constexpr bool stages_output() const { return columns >= 64 && !has_weight_pass(); }

  // Few tokens leave the pace to DRAM, which likes whole lines of weights.
  constexpr int stage_k() const { return columns <= 64 ? kBlockK : kStepK; }
  constexpr int token_bytes() const { return tokens() * stage_k() * 2; }
  constexpr int stage_bytes() const { return token_bytes() + weights() * stage_k() * weight_bytes(); }
  // The tallest tiles have room, or registers, for just one.
  constexpr int scale_slots() const { return columns > 128 ? 1 : columns > 64 ? 2 : kMostScaleSlots; }
  constexpr int chunk_bytes() const { return has_weight_pass() ? 0 : weights() * kChunkBlocks * 4; }
  // A fragment is a warp's sums for 8 columns.
  constexpr int fragments() const { return 4 * math_groups * columns / 8; }
};

// clang-format off
constexpr Variant kVariants[] = {
    // form           columns groups ahead block registers
    {Form::kTokenPass,    16, 2, false, 0.555,  88},
    {Form::kTokenPass,    32, 1, true,  0.261, 104},
    {Form::kTokenPass,    64, 1, false, 0.416, 120},
    {Form::kTokenPass,    64, 2, true,  0.530, 136},
    {Form::kTokenPass,    64, 3, false, 0.873, 136},
    {Form::kTokenPass,   128, 1, true,  0.427, 168},
    {Form::kTokenPass,   128, 2, true,  0.757, 168},
    {Form::kTokenPass,   128, 3, false, 1.130, 152},
    {Form::kTokenPass,   176, 3, false, 1.320, 152},
    {Form::kTokenPass,   192, 2, true,  0.929, 232},
    {Form::kTokenPass,   256, 2, false, 1.210, 224},
    {Form::kQuantizing,   16, 1, false, 0.371,  88, 64},
    {Form::kQuantizing,   32, 1, true,  0.371, 104, 72},
    {Form::kQuantizing,   32, 2, false, 0.638, 104, 72},
    {Form::kQuantizing,   32, 3, false, 0.890, 112, 72},
    {Form::kQuantizing,   96, 3, false, 1.260, 120, 80},
    {Form::kWeightPass,  144, 2, true,  0.930, 208},
};
// clang-format on

constexpr int kVariantCount = sizeof(kVariants) / sizeof(Variant);

// Byte offsets from the first stage, which follows the barriers.
struct SharedLayout {
  int staging;  // the output on its way out, or the inbox of a CTA that shares its tile's K
  int scales;
  int total;  // with the barriers
};

constexpr int kFragmentBytes = 16 * 8 * 4;

constexpr SharedLayout shared_layout(const Variant& variant, int stages, int splits) {
  const int staging = stages * variant.stage_bytes();
  const int inbox = round_up(variant.fragments(), splits) * kFragmentBytes;
  const int output = variant.stages_output() ? variant.tokens() * variant.weights() * 2 : 0;
  const int scales = staging + (splits > 1 ? inbox : output);
  return {staging, scales, kBarrierBytes + scales + variant.scale_slots() * variant.chunk_bytes()};
}

}  // namespace fp8blk::sm90::mxfp8
