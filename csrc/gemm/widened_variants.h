// The compiled forms of the sm90 kernel for MXFP8 (sm90/widened/), and the shared memory that each needs.
#pragma once

#include "gemm/params.h"

namespace fp8blk::sm90::widened {

constexpr int kGroup = 32;       // values of K that share a scale
constexpr int kStepK = 64;       // values of K in a box of tokens, and in a batch of wgmmas
constexpr int kChunkBlocks = 4;  // K blocks whose weight scales are loaded together, a word for each
constexpr int kMostStages = 16;
constexpr int kMostScaleSlots = 4;
constexpr int kBarrierBytes = 1024;  // keeps the stages aligned for the swizzle
constexpr int kFeedRegisters = 40;

struct Variant {
  int tokens;
  int math_groups;  // warpgroups that multiply, each with 64 rows of the weight
  int math_registers;
  int quantizer_registers = 0;  // if there is a warpgroup that quantizes bf16 tokens

  constexpr int weights() const { return 64 * math_groups; }
  constexpr bool quantizes() const { return quantizer_registers > 0; }
  constexpr int warpgroups() const { return math_groups + 1 + quantizes(); }
  constexpr int threads() const { return 128 * warpgroups(); }
  constexpr int launch_registers() const {
    return round_up(
        ceil_div(math_groups * math_registers + kFeedRegisters + quantizer_registers, warpgroups()), 8);
  }
  constexpr bool can_share_sm() const { return launch_registers() * threads() <= 32768; }
  constexpr bool can_split() const { return tokens <= 128; }
  // Few tokens go straight from the registers.
  constexpr bool stages_output() const { return tokens >= 64; }

  // Few tokens leave the pace to DRAM, which likes whole lines of weights.
  constexpr int stage_k() const { return tokens <= 64 ? kBlockK : kStepK; }
  constexpr int token_bytes() const { return tokens * stage_k() * 2; }
  constexpr int stage_bytes() const { return token_bytes() + weights() * stage_k(); }
  // The tallest tile leaves room for one.
  constexpr int scale_slots() const { return tokens == 256 ? 1 : tokens > 64 ? 2 : kMostScaleSlots; }
  constexpr int chunk_bytes() const { return weights() * kChunkBlocks * 4; }
  // A fragment is a warp's sums for 8 tokens.
  constexpr int fragments() const { return 4 * math_groups * tokens / 8; }
};

// clang-format off
constexpr Variant kVariants[] = {
    // tokens groups registers
    { 16, 1,  88},
    { 16, 2,  88},
    { 32, 1, 104},
    { 32, 2,  96},
    { 64, 1, 120},
    { 64, 2, 136},
    {128, 1, 168},
    {128, 2, 168},
    {192, 2, 232},
    {256, 2, 232},
    { 96, 3, 152},
    {176, 3, 152},
    { 16, 1,  88, 64},
    { 16, 2,  80, 56},
    { 32, 1, 104, 72},
    { 32, 2, 104, 72},
    { 64, 2, 136, 104},
    {128, 2, 168, 104},
    { 96, 3, 120, 80},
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
  const int scales = staging + (splits > 1 ? round_up(variant.fragments(), splits) * kFragmentBytes
                                : variant.stages_output() ? variant.tokens * variant.weights() * 2
                                                          : 0);
  return {staging, scales, kBarrierBytes + scales + variant.scale_slots() * variant.chunk_bytes()};
}

}  // namespace fp8blk::sm90::widened
