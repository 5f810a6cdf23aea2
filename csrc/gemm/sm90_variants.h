// The compiled forms of the sm90 kernel, and the shared memory that each needs.
#pragma once

#include <numeric>

#include "gemm/params.h"

namespace fp8blk::sm90 {

constexpr int kSlabRows = 64;  // rows of one wgmma
constexpr int kMaxStages = 16;
constexpr int kTileSlots = 4;  // tiles that the scheduler may run ahead
constexpr int kBarrierBytes = 512;
constexpr int kWholeSmBytes = 227 * 1024;
constexpr int kHalfSmBytes = 112 * 1024;  // two such CTAs and a quantizer's fit an SM

struct Variant {
  int tokens, weights;  // the tile: rows of `a` by rows of `w`
  // Weights fill wgmma's 64-row side and tokens its narrow one. Every weight row then has its own scale.
  bool swapped;
  int math_groups;  // warpgroups that multiply
  int in_flight;    // wgmma batches that run while an earlier one is promoted, plus that one
  int unroll;       // K blocks between two drains of the tensor cores
  int math_registers, feed_registers;
  int parts = 1;           // scale groups in a K block: 1 or 4
  bool quantizes = false;  // takes bf16 or fp16 tokens

  constexpr int mma_rows() const { return swapped ? weights : tokens; }
  constexpr int mma_columns() const { return swapped ? tokens : weights; }
  constexpr int feed_groups() const { return quantizes ? 2 : 1; }
  constexpr int threads() const { return 128 * (math_groups + feed_groups()); }
  constexpr int scale_warps() const { return 4 * feed_groups() - 2; }
  constexpr int launch_registers() const {
    return (math_groups * math_registers + feed_groups() * feed_registers) / (math_groups + feed_groups());
  }
  constexpr bool can_share_sm() const { return launch_registers() * threads() <= 32768; }

  constexpr int weights_per_scale() const { return swapped ? 1 : std::gcd(weights, 128); }
  constexpr int weight_scales() const { return weights / weights_per_scale(); }
  constexpr int scales_per_part() const { return tokens + round_up(weight_scales(), 4); }
  constexpr int code_bytes() const { return (tokens + weights) * kBlockK; }
  constexpr int scale_bytes() const { return parts * scales_per_part() * 4; }
  constexpr int staging_bytes() const { return tokens * weights * 2; }
};

// clang-format off
constexpr Variant kVariants[] = {
    // tokens weights swapped groups in_flight unroll registers parts quantizes
    { 16,  64, true,  1, 2, 4,  80, 80},
    { 16, 128, true,  1, 4, 2,  96, 96},
    { 32,  64, true,  1, 2, 4,  96, 96},
    { 32, 128, true,  1, 2, 2, 136, 72},
    { 64,  64, true,  1, 2, 4, 160, 48},
    { 64, 128, true,  2, 1, 1, 96, 48},
    {128, 128, true,  2, 1, 1, 216, 72},
    { 16,  64, true,  1, 2, 4,  80, 80, 1, true},
    { 16, 128, true,  1, 2, 2,  80, 80, 1, true},
    { 16,  64, true,  1, 4, 1,  96, 96, 4},
    { 64, 128, true,  2, 2, 1, 200, 104, 4},
    { 64,  32, false, 1, 2, 4,  96, 96},
    { 64,  64, false, 1, 2, 4, 144, 64},
    { 64, 128, false, 1, 1, 2, 160, 48},
    {128,  32, false, 1, 2, 2, 128, 80},
    {128,  64, false, 1, 2, 2, 160, 48},
    {128,  64, false, 2, 2, 4, 168, 168},
    {128,  96, false, 2, 2, 4, 216, 72},
    {128, 112, false, 2, 2, 4, 224, 56},
    {128, 128, false, 2, 2, 4, 224, 56},
    {128, 128, false, 2, 1, 2, 168, 168},
    {128, 144, false, 2, 1, 2, 216, 72},
    {128, 160, false, 2, 1, 2, 216, 72},
    {128, 176, false, 2, 1, 2, 224, 56},
    {128, 192, false, 2, 1, 2, 232, 40},
    {256,  64, false, 2, 2, 2, 216, 72},
    {256, 112, false, 2, 1, 1, 224, 56},
    {256, 128, false, 2, 1, 1, 232, 40},
    {192, 128, false, 3, 1, 1, 160, 32},
};
// clang-format on

constexpr int kVariantCount = sizeof(kVariants) / sizeof(Variant);

// Byte offsets; the stages' codes come first.
struct SharedLayout {
  int staging, scales, bias, barriers, total;
};

// A CTA with a single tile is done with its stages by the epilogue, and stages its output in them.
constexpr SharedLayout shared_layout(const Variant& variant, int stages, bool single_tile) {
  const int codes = stages * variant.code_bytes();
  const int staging = single_tile ? 0 : codes;
  const int scales = greatest(codes, staging + variant.staging_bytes());
  const int bias = scales + stages * variant.scale_bytes();
  const int barriers = bias + kTileSlots * variant.weights * 4;
  return {staging, scales, bias, barriers, barriers + kBarrierBytes};
}

constexpr int kFragmentBytes = 16 * 8 * 4;  // a warp's 16 x 8 piece of the accumulator

// What a CTA receives, into its stages, when `splits` CTAs share a tile.
constexpr int partial_sum_bytes(const Variant& variant, int splits) {
  return ceil_div(variant.tokens * variant.weights * 4 / kFragmentBytes, splits) * splits * kFragmentBytes;
}

}  // namespace fp8blk::sm90
