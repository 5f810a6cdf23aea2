#include "common/tensor_map.h"
#include "sm90/mxfp4_gemm/prefill_moe/kernel.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {
namespace {

// One box is a tile's K block. The coordinates are the byte, the row in a group of rows, that group, gate or
// up, and the expert. The second product has one group. Past the ends of gate and of up come zeros.
void map_weights(CUtensorMap& map, const GemmParams& params) {
  const GemmShape& shape = params.shape;
  const bool gated = shape.swiglu;
  const int halves = gated ? 2 : 1, half_rows = shape.n / halves, rows = gated ? kGroup : shape.n;
  const int64_t row_stride = params.w.row_stride;
  encode_tensor_map(map, params.w.data, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                    {{shape.k / 2, 1, kWeightBlockBytes},
                     {rows, row_stride, gated ? Tiling::kGatedRun : kWeights},
                     {half_rows / rows, rows * row_stride, gated ? kBlockK / kGroup : 1},
                     {halves, half_rows * row_stride, halves},
                     {shape.batches, shape.batches > 1 ? params.w.batch_stride : shape.n * row_stride, 1}},
                    CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

Phase phase_of(const Product& product) {
  constexpr int kItemBlocks = 8;  // about as long as claiming the next item takes
  const GemmShape& shape = product.params.shape;
  Phase phase{{}, product.tokens, product.records, tiling_of(shape), shape.k_blocks()};
  map_weights(phase.weight_map, product.params);
  phase.tiles_in_item = greatest(kItemBlocks / phase.blocks, 1);
  phase.items = ceil_div(phase.tiling.across, phase.tiles_in_item);
  phase.by_items = Divisor(phase.items);
  return phase;
}

ActivationCase activation_case_of(const Layer& layer) {
  if (layer.x.element != Element::kBFloat16 || layer.weight_on_input ||
      layer.activation.kind != Activation::Kind::kSilu)
    return ActivationCase::kAny;
  return layer.activation.is_plain_swiglu() && layer.up_bias.data == nullptr ? ActivationCase::kPlainBFloat16
                                                                             : ActivationCase::kSiluBFloat16;
}

void launch_products(const Params& params, const Plan& plan, cudaStream_t stream) {
  const Layer& layer = params.layer;
  Arguments args{phase_of(params.up), phase_of(params.down)};
  const GemmParams& down = params.down.params;
  for (const int rows : {kLongBox, kShortBox}) {
    encode_tensor_map(rows == kLongBox ? args.long_out_map : args.short_out_map, down.out,
                      {CU_TENSOR_MAP_DATA_TYPE_UINT16, round_up(down.shape.n, 8), params.down.tokens.rows, 1,
                       kSlabRows, rows, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE});
  }
  args.agenda = params.agenda, args.row_tokens = params.row_tokens;
  args.stage_bytes = stage_bytes_for(plan.tile_rows);
  args.stages = least<int>(sizeof(Shared::ring) / args.stage_bytes, kMostStages);
  args.by_stages = Divisor(args.stages);
  args.bias = layer.up_bias, args.row_weights = params.runs.row_weights, args.activation = layer.activation;
  args.activation_case = activation_case_of(layer);
  args.format = layer.scale_format, args.element = layer.x.element;
  launch(plan.gathers ? mxfp4_experts<true> : mxfp4_experts<false>,
         {dim3(2 * plan.pairs), 32 * kWarps, sizeof(Shared), 2}, stream, args);
}

}  // namespace

void launch_experts(const Params& params, const Plan& plan, cudaStream_t stream) {
  launch_sort_slots(params.layer.slots, params.runs, stream);
  launch_make_records(params.up, stream);
  launch_make_records(params.down, stream);
  launch_prepare_rows(params, plan, stream);
  launch_products(params, plan, stream);
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
