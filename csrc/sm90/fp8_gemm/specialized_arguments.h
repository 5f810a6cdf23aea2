// The usual product has a specialized kernel: the same source, compiled for arguments of which most are
// constants. It starts about a microsecond sooner. What a CTA runs then fits its SM's instruction cache, and
// it reads few lines of the constant cache, of which each is a miss.
#pragma once

#include "sm90/fp8_gemm/arguments.h"

namespace fp8blk::sm90::fp8 {

class SpecializedArguments {
 public:
  // One weight with fp32 scales for blocks of 128 x 128 or 128 x 64, and a bf16 result with no bias.
  static bool can_stand_for(const Arguments& args) {
    const Variant& variant = kVariants[args.plan.variant];
    const GemmParams& params = args.params;
    const GemmShape& shape = params.shape;
    const bool usual_tokens =
        variant.quantizes() || (variant.swap_ab() ? params.a_scales.element == Element::kFloat32
                                                  : args.has_a_scales_map && !args.has_one_token_scale);
    return variant.has_specialized_form() && args.has_first_wave && usual_tokens &&
           shape.block_n == kBlockK && shape.block_k == variant.part_k() &&
           params.w_scales.element == Element::kFloat32 && params.w_scales.column_stride == sizeof(float) &&
           !args.has_columns && params.out.element == Element::kBFloat16 && shape.n % 8 == 0;
  }

  explicit SpecializedArguments(const Arguments& args)
      : first_wave_(args.first_wave),
        cluster_size_(args.cluster_size),
        cluster_blocks_(args.cluster_blocks),
        splits_(args.plan.splits),
        cluster_rows_(args.plan.cluster_rows),
        cluster_columns_(args.plan.cluster_columns),
        stages_(args.plan.stages),
        has_cluster_(args.has_cluster),
        stream_weights_(args.plan.stream_weights),
        quantizers_share_blocks_(args.plan.quantizers_share_blocks),
        token_element_(args.params.a.element),
        scale_format_(args.params.scale_format),
        a_boxes_(args.a_boxes),
        w_boxes_(args.w_boxes),
        w_scales_(args.params.w_scales.data),
        w_scales_row_stride_(args.params.w_scales.row_stride),
        eighth_of_n_(args.params.shape.n / 8),
        k_(args.params.shape.k),
        trigger_chunk_(args.trigger_chunk),
        staging_at_(args.layout.staging),
        scales_at_(args.layout.scales),
        made_scales_at_(args.layout.made_scales),
        prefetch_blocks_(args.plan.prefetch_blocks),
        a_scales_(args.params.a_scales.data),
        w_(args.params.w.data),
        out_(args.params.out.data),
        w_row_stride_(args.params.w.row_stride),
        out_row_stride_(args.params.out.row_stride),
        a_scales_row_stride_(args.params.a_scales.row_stride),
        a_scales_column_stride_(args.params.a_scales.column_stride),
        prefetch_rows_(args.plan.prefetch_rows),
        prefetch_depth_(args.plan.prefetch_depth),
        clusters_(args.plan.clusters),
        units_(args.units),
        m_tail_end_(args.m_tail_end),
        store_pace_(args.store_pace),
        scheduler_(args.scheduler) {}

  // Never in memory: the compiler keeps each member as the constant or the parameter that it is given here.
  FP8BLK_HOST_DEVICE Arguments expanded(bool swap_ab, int block_k) const {
    const unsigned k = k_;
    return {
        .first_wave = first_wave_,
        .cluster_size = cluster_size_,
        .cluster_blocks = cluster_blocks_,
        .has_first_wave = true,
        .has_cluster = has_cluster_,
        .has_out_map = !swap_ab && splits_ == 1,
        .has_a_scales_map = !swap_ab,
        .has_scale_columns = !swap_ab,
        .a_boxes = a_boxes_,
        .w_boxes = w_boxes_,
        .plan = {.splits = splits_,
                 .cluster_rows = cluster_rows_,
                 .cluster_columns = cluster_columns_,
                 .stages = stages_,
                 .clusters = clusters_,
                 .prefetch_blocks = prefetch_blocks_,
                 .prefetch_rows = prefetch_rows_,
                 .prefetch_depth = prefetch_depth_,
                 .stream_weights = stream_weights_,
                 .quantizers_share_blocks = quantizers_share_blocks_},
        .layout = {.staging = staging_at_, .scales = scales_at_, .made_scales = made_scales_at_},
        .groups = {Divisor(1), (k - 1) / block_k},
        .block_n = Divisor(kBlockK),
        .params = {.shape = {first_wave_.rows(), 8 * eighth_of_n_, k_, 1, kBlockK, block_k},
                   .a = {.element = token_element_},
                   .a_scales = {a_scales_, 0, a_scales_row_stride_, a_scales_column_stride_},
                   .w = {w_, 0, w_row_stride_, 1, Element::kE4M3},
                   .w_scales = {w_scales_, 0, w_scales_row_stride_, sizeof(float)},
                   .out = {out_, 0, out_row_stride_, 2, Element::kBFloat16},
                   .scale_format = scale_format_},
        .units = units_,
        .scheduler = scheduler_,
        .store_pace = store_pace_,
        .trigger_chunk = trigger_chunk_,
        .m_tail_end = m_tail_end_,
    };
  }

 private:
  // In the order of need. A kernel's parameters start 48 bytes before the end of a line.
  FirstWave first_wave_;
  Divisor cluster_size_;
  int cluster_blocks_;
  uint8_t splits_, cluster_rows_, cluster_columns_, stages_;
  bool has_cluster_, stream_weights_, quantizers_share_blocks_;
  Element token_element_;
  ScaleFormat scale_format_;

  Boxes a_boxes_, w_boxes_;
  char* w_scales_;
  uint32_t w_scales_row_stride_;
  int eighth_of_n_, k_, trigger_chunk_, staging_at_, scales_at_, made_scales_at_, prefetch_blocks_;

  char *a_scales_, *w_, *out_;
  int64_t w_row_stride_, out_row_stride_;
  uint32_t a_scales_row_stride_, a_scales_column_stride_;
  int prefetch_rows_, prefetch_depth_, clusters_;
  unsigned units_;
  int m_tail_end_;

  StorePace store_pace_;
  TileScheduler scheduler_;
};

using SpecializedKernel = void (*)(SpecializedArguments, TensorMaps);

struct Kernels {
  Kernel general;
  SpecializedKernel specialized;  // unless the variant has no such form
};

// The variants are spread over this many source files, which compile in parallel.
constexpr int kShards = 4;

template <int kShard>
Kernels kernels_in_shard(int variant);

}  // namespace fp8blk::sm90::fp8
