#include "common/driver.h"
#include "common/tensor_map.h"
#include "common/tensor_map_fix.h"
#include "sm90/mxfp4_gemm/prefill_moe/kernel.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {
namespace {

// One box is a tile's K block. The coordinates are the byte, the row in a group of rows, that group, gate or
// up, and the expert. The second product has one group. Past the ends of gate and of up come zeros.
void map_weights(CUtensorMap& map, const GemmParams& params) {
  const GemmShape& shape = params.shape;
  const bool gated = shape.swiglu;
  const cuuint64_t n = shape.n, rows = gated ? kGroup : n, halves = gated ? 2 : 1;
  const cuuint64_t row_stride = params.w.row_stride;
  const cuuint64_t batch_stride = shape.batches > 1 ? params.w.batch_stride : n * row_stride;
  const cuuint64_t sizes[] = {cuuint64_t(shape.k / 2), rows, n / halves / rows, halves,
                              cuuint64_t(shape.batches)};
  const cuuint64_t strides[] = {row_stride, rows * row_stride, n / halves * row_stride, batch_stride};
  const cuuint32_t gated_box[] = {kWeightBlockBytes, Tiling::kGatedRun, kBlockK / kGroup, 2, 1};
  const cuuint32_t plain_box[] = {kWeightBlockBytes, kWeights, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  check_driver(
      FP8BLK_DRIVER(cuTensorMapEncodeTiled)(
          &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 5, params.w.data, sizes, strides,
          gated ? gated_box : plain_box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "making a TMA descriptor");
  fix_small_tensor_map(map, (shape.batches - 1) * batch_stride + (n - 1) * row_stride + sizes[0]);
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
