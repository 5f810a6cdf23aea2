#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "sm90/mxfp8_gemm/arguments.h"
#include "sm90/mxfp8_gemm/gemm.h"

namespace fp8blk::sm90::mxfp8 {
namespace {

void describe_operands(Arguments& args, const View& upconverted) {
  const GemmParams& params = args.params;
  const Plan& plan = args.plan;
  const GemmShape& shape = params.shape;
  const Variant& variant = kVariants[plan.variant];
  constexpr auto kPromotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const auto describe_bf16 = [&](CUtensorMap& map, const View& view, int64_t columns, int rows,
                                 int box_rows) {
    encode_tensor_map(map, view,
                      {CU_TENSOR_MAP_DATA_TYPE_UINT16, columns, rows, shape.batches, kStepK, box_rows,
                       CU_TENSOR_MAP_SWIZZLE_128B, kPromotion});
  };

  args.has_out_map = variant.stages_output() && plan.splits == 1 && params.out.element != Element::kFloat32 &&
                     shape.n % 8 == 0 && params.out.has_aligned_rows(2);
  if (args.has_out_map) {
    encode_tensor_map(
        args.out_map, params.out,
        {CU_TENSOR_MAP_DATA_TYPE_UINT16, shape.n, shape.m, shape.batches, 64,
         least(variant.tokens(), shape.m), CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE});
  }
  const int weight_rows = variant.weights() / plan.cluster_rows;
  if (variant.has_weight_pass()) {
    describe_bf16(args.w_map, upconverted, upconverted_columns(shape.k), shape.n, weight_rows);
  } else {
    const auto swizzle = variant.stage_k() == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
    encode_tensor_map(args.w_map, params.w,
                      {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k, shape.n, shape.batches, variant.stage_k(),
                       weight_rows, swizzle, kPromotion});
  }

  // Rows past the matrix cost TMA time to fill. Left out, they hold stale bytes that reach no stored result,
  // but a staged tile would take them for results that are not finite.
  const int rows =
      args.has_out_map || plan.cluster_columns > 1 ? variant.tokens() : least(variant.tokens(), shape.m);
  describe_bf16(args.token_map, variant.quantizes() ? params.a : upconverted,
                variant.quantizes() ? shape.k : upconverted_columns(shape.k), shape.m,
                rows / plan.cluster_columns);
  args.stage_bytes = (2 * rows + variant.weight_bytes() * variant.weights()) * variant.stage_k();
}

}  // namespace

void launch_gemm(const GemmParams& params, const Bf16Operand& upconverted, const Plan& plan,
                 cudaStream_t stream) {
  Arguments args;
  args.params = params;
  args.plan = plan;
  args.scheduler = TileScheduler(params.shape, plan.grid(), params.rows);
  args.layout = plan.layout();
  args.units = args.scheduler.count_units(0, params.shape.batches);
  for (int rank = 0; rank <= plan.splits; ++rank)
    args.split_points[rank] = split_point(params.shape.k_blocks(), Divisor(plan.splits), rank);
  args.block_n = Divisor(params.shape.block_n);
  args.splits = Divisor(plan.splits);
  args.upconverted = upconverted;
  if (plan.streams) args.stream = plan.token_stream(params.shape);
  describe_operands(args, upconverted.values);
  launch(kernel_of(plan.variant),
         {dim3(plan.clusters * plan.cluster_size()), kVariants[plan.variant].threads(), args.layout.total,
          plan.cluster_size()},
         stream, args);
}

}  // namespace fp8blk::sm90::mxfp8
