// The compiled forms of the sm90 kernel, and the shared memory that each needs.
#pragma once

#include <bit>
#include <numeric>

#include "sm90/common/hardware.h"

namespace fp8blk::sm90::fp8 {

// Rows of the M tail that a tile can take along (m_tail.h). The sums of more would not fit the registers.
constexpr int kMTailRows = 8;
constexpr int kMaxStages = 16;
constexpr int kTileSlots = 4;  // tiles that the scheduler may run ahead
constexpr int kChunkSlots = 3;
constexpr int kControlBytes = 1024;  // barriers and tile slots; keeps the stages aligned for the swizzle
constexpr int kSwigluPitch =
    kBlockK + 16;  // of staged codes; the padding keeps a warp's stores in different banks
constexpr int kPairedValueBytes = 4 * 32 * kBlockK * 2;  // 32 rows of a K block for each quantizer warp

// What a variant is for.
enum class Kind {
  kWide,        // tokens fill wgmma's 64-row side
  kMTail,       // the same, and tiles take along the few rows past the last whole one
  kSwiglu,      // the same, against 128 rows of a gate and their 128 of up
  kPaired,      // the same, for bf16 or fp16 tokens, of which each CTA of a pair quantizes half for both
  kSwapAB,      // weights do, and the tokens can be few; so in all the kinds below
  kQuantizing,  // takes bf16 or fp16 tokens
  kRowScales,   // every weight row may have its own scale
};

// What tells the variants apart.
struct VariantKey {
  Kind kind;
  int tokens, weights, buffers, parts = 1;

  bool operator==(const VariantKey&) const = default;
};

struct Variant {
  Kind kind;
  int tokens, weights;  // the tile: rows of `a` by rows of `w`
  int math_groups;      // warpgroups that multiply
  int buffers;  // partial sums that a warpgroup holds; with two, one is promoted under the other's wgmma
  int math_registers, feed_registers;
  int parts = 1;  // promotions in a K block: 2 for groups of 64, and 4 for groups of 32
  int quantizer_registers = feed_registers;

  constexpr VariantKey key() const { return {kind, tokens, weights, buffers, parts}; }
  constexpr bool swap_ab() const { return kind >= Kind::kSwapAB; }
  constexpr bool has_m_tail() const { return kind == Kind::kMTail; }
  constexpr bool swiglu() const { return kind == Kind::kSwiglu; }
  constexpr bool paired() const { return kind == Kind::kPaired; }
  constexpr bool quantizes() const { return kind == Kind::kQuantizing || paired(); }
  constexpr bool may_stream() const {
    return tokens >= 128 && !has_m_tail() && parts == 1;
  }  // beside the streaming quantizer
  constexpr bool has_specialized_form() const {
    return parts <= 2 &&
           (kind == Kind::kWide || has_m_tail() || kind == Kind::kSwapAB || kind == Kind::kQuantizing);
  }
  constexpr int part_k() const { return kBlockK / parts; }
  // Gate and up, or a half for each warpgroup.
  constexpr int weight_halves() const { return swiglu() || paired() ? 2 : 1; }
  constexpr int mma_columns() const { return swap_ab() ? tokens : weights / weight_halves(); }
  // A short tile has fewer weights than wgmma has rows, and multiplies stale bytes in the others.
  constexpr int slab_weights() const { return swap_ab() ? round_up(weights, kSlabRows) : weights; }
  constexpr bool is_short() const { return weights < slab_weights(); }
  constexpr int groups() const { return math_groups + 1 + quantizes(); }
  constexpr int threads() const { return 128 * groups(); }
  constexpr int launch_registers() const {
    return (math_groups * math_registers + feed_registers + quantizes() * quantizer_registers) / groups();
  }
  constexpr bool can_share_sm() const { return launch_registers() * threads() <= 32768; }

  // Blocks of a multiple of this height need no kRowScales. Groups of 32 mostly come in square blocks.
  constexpr int least_block_n() const { return parts == 4 ? 32 : kSlabRows; }
  constexpr int weights_per_scale() const {
    if (kind == Kind::kRowScales) return 1;
    return swap_ab() || parts == 4 ? std::gcd(weights, least_block_n()) : std::gcd(mma_columns(), 128);
  }
  constexpr int weight_scales() const {
    return slab_weights() / weight_halves() / weights_per_scale();
  }  // in a half
  constexpr int weight_scale_slots() const {
    return weight_halves() * std::bit_ceil(unsigned(weight_scales()));
  }
  constexpr int m_tail_rows() const { return has_m_tail() ? kMTailRows : 0; }
  constexpr int chunk_blocks() const {
    if (kind == Kind::kRowScales) return ceil_div(tokens >= 128 ? 2 : 4, parts);
    if (tokens >= 128 || paired()) return parts == 1 ? 4 : 2;
    return least(8, (tokens == 16 ? 16 : 8) / parts);  // a scale warp's registers hold 256 token scales
  }
  // From one promotion's token scales to the next's. TMA starts only at a multiple of 4 rows, and an expert's
  // tile anywhere, so where its box may be wider it takes 4 more.
  constexpr int token_scale_pitch() const {
    return kind == Kind::kWide && tokens >= 128 && tokens < 256 ? tokens + 4 : tokens;
  }
  constexpr int chunk_floats() const {
    const int in_part = token_scale_pitch() + weight_scale_slots() + m_tail_rows();
    return round_up(chunk_blocks() * parts * in_part, 32);  // as TMA aligns
  }
  constexpr int token_bytes() const { return tokens * kBlockK * (kind == Kind::kQuantizing ? 2 : 1); }
  constexpr int code_bytes() const { return token_bytes() + (weights + m_tail_rows()) * kBlockK; }
  constexpr int staging_bytes() const { return tokens * (swiglu() ? kSwigluPitch : slab_weights() * 2); }
};

// clang-format off
constexpr Variant kVariants[] = {
    // kind          tokens weights groups buffers registers parts
    {Kind::kSwapAB,      16,  64, 1, 2,  80,  80},
    {Kind::kSwapAB,      16, 128, 1, 2,  96,  96},
    {Kind::kSwapAB,      32,  64, 1, 2,  96,  96},
    {Kind::kSwapAB,      32, 128, 1, 2, 136,  72},
    {Kind::kQuantizing,  16,  64, 1, 2,  80,  80},
    {Kind::kQuantizing,  16, 128, 1, 2,  80,  80},
    {Kind::kRowScales,   16,  64, 1, 2,  80,  80},
    {Kind::kRowScales,   64, 128, 2, 1, 168, 168},
    {Kind::kRowScales,  128, 128, 2, 1, 216,  72},
    {Kind::kRowScales,   16,  64, 1, 2,  96,  96, 4},
    {Kind::kRowScales,   64, 128, 2, 2, 168, 168, 4},
    {Kind::kWide,        64,  32, 1, 2,  96,  96},
    {Kind::kWide,        64,  48, 1, 2, 144,  64},
    {Kind::kWide,        64,  64, 1, 2, 144,  64},
    {Kind::kWide,        64,  96, 1, 1, 160,  48},
    {Kind::kWide,        64, 128, 1, 1, 160,  48},
    {Kind::kWide,       128,  64, 2, 1,  96,  48},
    {Kind::kWide,       128,  64, 2, 2, 168, 168},
    {Kind::kWide,       128,  80, 2, 2, 168, 168},
    {Kind::kWide,       128,  96, 2, 2, 216,  72},
    {Kind::kWide,       128, 112, 2, 2, 224,  56},
    {Kind::kWide,       128, 128, 2, 2, 224,  56},
    {Kind::kWide,       128, 128, 2, 1, 168, 168},
    {Kind::kWide,       128, 144, 2, 1, 216,  72},
    {Kind::kWide,       128, 160, 2, 1, 216,  72},
    {Kind::kWide,       128, 192, 2, 1, 224,  56},
    {Kind::kWide,       256, 112, 2, 1, 224,  56},
    {Kind::kWide,       256, 128, 2, 1, 224,  56},
    {Kind::kSwiglu,     128, 256, 2, 1, 224,  56},
    {Kind::kPaired,      64, 288, 2, 1, 184,  48, 1, 96},
    {Kind::kWide,        64, 128, 1, 2, 232, 232},
    {Kind::kSwapAB,      16,  40, 1, 2,  80,  80},
    {Kind::kSwapAB,      16,  56, 1, 2,  80,  80},
    {Kind::kWide,       192,  64, 3, 2, 152,  56},
    {Kind::kWide,       192,  80, 3, 1, 152,  56},
    {Kind::kWide,       192,  96, 3, 1, 152,  56},
    {Kind::kWide,       192, 112, 3, 1, 152,  56},
    {Kind::kWide,       192, 128, 3, 1, 152,  56},
    {Kind::kMTail,      128,  96, 2, 2, 216,  72},
    {Kind::kMTail,      128, 128, 2, 2, 224,  56},
    {Kind::kMTail,      128, 160, 2, 1, 224,  56},
    {Kind::kMTail,      256, 128, 2, 1, 224,  56},
    {Kind::kSwapAB,      16,  64, 1, 2,  96,  96, 2},
    {Kind::kSwapAB,      32,  64, 1, 2,  96,  96, 2},
    {Kind::kQuantizing,  16,  64, 1, 2,  80,  80, 2},
    {Kind::kRowScales,   16,  64, 1, 2,  96,  96, 2},
    {Kind::kRowScales,  128, 128, 2, 1, 216,  72, 2},
    {Kind::kWide,        64,  32, 1, 2,  96,  96, 2},
    {Kind::kWide,        64,  64, 1, 2, 144,  64, 2},
    {Kind::kWide,        64, 128, 1, 2, 232, 232, 2},
    {Kind::kWide,       128,  64, 2, 2, 168, 168, 2},
    {Kind::kWide,       128, 128, 2, 2, 224,  56, 2},
    {Kind::kWide,       128, 192, 2, 1, 224,  56, 2},
    {Kind::kWide,       192, 128, 3, 1, 152,  56, 2},
    {Kind::kSwapAB,      32,  64, 1, 2,  96,  96, 4},
    {Kind::kQuantizing,  16,  64, 1, 2,  80,  80, 4},
    {Kind::kWide,       128,  64, 2, 2, 168, 168, 4},
    {Kind::kWide,       128, 128, 2, 2, 224,  56, 4},
};
// clang-format on

constexpr int kVariantCount = sizeof(kVariants) / sizeof(Variant);

constexpr int kMaxOwnInboxBytes = 34 * 1024;

// A CTA that shares its tile's K gets its share of the tile's 16 x 8 fragments from every CTA.
constexpr int inbox_bytes(const Variant& variant, int splits) {
  return round_up(variant.tokens * variant.slab_weights() / 128, splits) * 128 * 4;
}

// Byte offsets from the first stage, which follows the control block.
struct SharedLayout {
  int values;   // tokens on their way to a paired variant's quantizer warps
  int staging;  // the output on its way out, or the inbox; 0 when it reuses the stages
  int scales, made_scales, columns;
  int total;  // with the control block
};

// A CTA with a single tile is done with its stages by the epilogue. Reusing them for an inbox costs a
// cluster-wide barrier, so a small one gets its own room.
constexpr SharedLayout shared_layout(const Variant& variant, int stages, int splits, bool single_tile) {
  const int values = stages * variant.code_bytes(),
            inputs = values + (variant.paired() ? kPairedValueBytes : 0);
  const int staged = splits > 1 ? inbox_bytes(variant, splits) : variant.staging_bytes();
  const int staging = single_tile && (splits == 1 || staged > kMaxOwnInboxBytes) ? 0 : inputs;
  const int scales = greatest(inputs, staging + staged);
  const int made_scales = scales + kChunkSlots * variant.chunk_floats() * 4;
  const int columns = made_scales + (variant.quantizes() ? stages * variant.parts * variant.tokens * 4 : 0);
  const int end = greatest(columns + kTileSlots * 2 * variant.slab_weights() * 4,
                           values + (variant.slab_weights() - variant.weights) * kBlockK);  // wgmma's reach
  return {values, staging, scales, made_scales, columns, kControlBytes + end};
}

}  // namespace fp8blk::sm90::fp8
