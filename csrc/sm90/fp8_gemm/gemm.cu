#include <cute/arch/copy_sm90_desc.hpp>
#include <utility>

#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "sm90/fp8_gemm/gemm.h"
#include "sm90/fp8_gemm/specialized_arguments.h"

namespace fp8blk::sm90::fp8 {

namespace {

Kernels kernels_of(int variant) {
  return [&]<int... kShard>(std::integer_sequence<int, kShard...>) {
    Kernels (*const shards[])(int) = {kernels_in_shard<kShard>...};
    return shards[variant % kShards](variant);
  }(std::make_integer_sequence<int, kShards>{});
}

ScaleGroups scale_groups(const GemmShape& shape, const Variant& variant) {
  return {Divisor(ceil_div(shape.block_k, variant.part_k())), uint32_t((shape.k - 1) / shape.block_k)};
}

// The tiles' boxes are all whole, so the M tail's can take the place of the last.
void describe_m_tail(Arguments& args, TensorMaps& maps) {
  const GemmShape& shape = args.params.shape;
  const int height = least(args.m_tail_end - shape.m, kMTailRows);
  encode_tensor_map(maps.a[1], args.params.a,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k, args.m_tail_end, 1, kBlockK, height,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  args.a_boxes.last_row = INT32_MAX, args.a_boxes.last_bytes = height * kBlockK;
}

void describe_operands(Arguments& args, TensorMaps& maps) {
  const GemmParams& params = args.params;
  const Plan& plan = args.plan;
  const GemmShape& shape = params.shape;
  const Variant& variant = kVariants[plan.variant];
  const int token_batches = shape.routing == Routing::kGrouped ? 1 : shape.batches;
  const auto describe = [&](CUtensorMap(&pair)[2], const View& view, int rows, int batches, int box_rows,
                            bool boxes_are_aligned, bool in_pairs) {
    const bool codes = view.element == Element::kE4M3, swizzled = codes || variant.paired();
    const auto encode = [&](CUtensorMap& map, int height) {
      encode_tensor_map(map, view,
                        {codes ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, shape.k,
                         rows, batches, swizzled ? 128 / bytes_of(view.element) : kBlockK, height,
                         swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                         in_pairs ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
    };
    const int last_row = boxes_are_aligned ? (rows - 1) / box_rows * box_rows : INT32_MAX;
    const int whole = least(box_rows, rows), last = boxes_are_aligned ? rows - last_row : whole;
    encode(pair[0], whole);
    if (last == whole) {
      pair[1] = pair[0];
    } else {
      encode(pair[1], last);
    }
    const int row_bytes = kBlockK * bytes_of(view.element);
    return Boxes{last_row, whole * row_bytes, last * row_bytes};
  };

  // DRAM serves a long stream faster when it is asked for two lines at a time.
  const bool long_stream = plan.stream_weights && (shape.routing != Routing::kDense || shape.k >= 4096);
  args.w_boxes =
      describe(maps.w, params.w, shape.n, shape.batches,
               variant.weights / greatest(variant.weight_halves(), plan.cluster_rows), true, long_stream);
  args.a_boxes = describe(maps.a, params.a, shape.m, token_batches, variant.tokens / plan.cluster_columns,
                          shape.routing != Routing::kGrouped, false);
  if (variant.has_m_tail()) describe_m_tail(args, maps);
  args.has_out_map = !variant.swap_ab() && !variant.swiglu() && plan.splits == 1 &&
                     params.out.element != Element::kFloat32 && shape.n % 8 == 0;
  if (args.has_out_map) {
    args.store_pace = store_pace(shape, plan);
    const bool swizzled = variant.mma_columns() % 64 == 0;
    encode_tensor_map(maps.out, params.out,
                      {CU_TENSOR_MAP_DATA_TYPE_UINT16, shape.n, shape.m, token_batches,
                       swizzled ? 64 : variant.mma_columns(), args.store_pace.box_rows,
                       swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                       CU_TENSOR_MAP_L2_PROMOTION_NONE});
  }
}

void describe_token_scales(Arguments& args, TensorMaps& maps) {
  const GemmShape& shape = args.params.shape;
  const Variant& variant = kVariants[args.plan.variant];
  const View& scales = args.params.a_scales;
  args.has_one_token_scale = scales.row_stride == 0 &&
                             (scales.column_stride == 0 || shape.block_k >= shape.k) &&
                             scales.element != Element::kPackedExponents;
  args.has_scale_columns = !variant.quantizes() && scales.element == Element::kFloat32 &&
                           scales.row_stride == sizeof(float) &&
                           (shape.block_k == variant.part_k() || shape.block_k >= shape.k);
  const int batches = shape.routing == Routing::kGrouped ? 1 : shape.batches;
  const View columns{scales.data, batches > 1 ? scales.batch_stride : 0, scales.column_stride,
                     scales.row_stride};
  args.has_a_scales_map = args.has_scale_columns && variant.tokens >= 64 && shape.block_k < shape.k &&
                          columns.has_aligned_rows(4) && columns.row_stride > 0 &&
                          (batches == 1 || columns.batch_stride > 0);
  if (!args.has_a_scales_map) return;
  const int rows = SpecializedArguments::can_stand_for(args) ? variant.tokens : variant.token_scale_pitch();
  encode_tensor_map(
      maps.a_scales, columns,
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, shape.m, args.groups.last + 1, batches, rows,
       variant.chunk_blocks() * variant.parts, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE});
}

// In a fused layer a product starts while an earlier one runs, and the SMs that are free first would each get
// two of its CTAs. Unless their work is short, it is faster to ask for over half an SM's shared memory.
int least_shared_bytes_in_layer(const GemmShape& shape) {
  constexpr int kMostRows = 128, kLeastWeightBytes = 8 << 20, kOverHalfSmBytes = 120 * 1024;
  const bool keeps_apart = shape.routing == Routing::kDense && shape.m <= kMostRows &&
                           int64_t{shape.n} * shape.k >= kLeastWeightBytes;
  return keeps_apart ? kOverHalfSmBytes : 0;
}

}  // namespace

void launch_gemm(const GemmParams& whole, const Plan& plan, cudaStream_t stream, bool in_fused_layer) {
  const Variant& variant = kVariants[plan.variant];
  Arguments args{};
  args.params = whole;
  args.params.shape = plan.tiled(whole.shape), args.m_tail_end = whole.shape.m;
  const GemmParams& params = args.params;
  args.plan = plan;
  args.scheduler = TileScheduler(params.shape, plan.grid(), params.rows);
  args.layout = plan.layout();
  args.cluster_size = Divisor(plan.cluster_size());
  args.cluster_blocks = params.shape.k_blocks() * plan.cluster_rows * plan.cluster_columns;
  args.has_cluster = plan.cluster_size() > 1;
  args.has_first_wave = params.token_flags == nullptr && FirstWave::covers(params.shape, plan);
  args.first_wave = args.has_first_wave ? FirstWave(params.shape, plan) : FirstWave{};
  args.units = args.has_first_wave ? args.scheduler.count_units(0, 1) : 0;
  args.trigger_chunk = trigger_chunk(params.shape, plan);
  args.deals_light_units_apart = params.shape.routing != Routing::kDense && !plan.stream_weights;
  args.block_n = Divisor(params.shape.block_n);
  if (params.token_flags != nullptr) args.stream = plan.token_stream(params.shape);
  args.scales_columns = params.shape.scales_columns();
  args.has_constant_scales = params.shape.block_k >= params.shape.k &&
                             params.shape.block_n >= params.shape.n && params.shape.batches == 1 &&
                             params.a_scales.row_stride == 0;
  args.has_columns = args.scales_columns || params.bias.data != nullptr;
  args.groups = scale_groups(params.shape, variant);
  TensorMaps maps;
  describe_operands(args, maps);
  describe_token_scales(args, maps);
  const int shared_bytes =
      greatest(args.layout.total, in_fused_layer ? least_shared_bytes_in_layer(whole.shape) : 0);
  const LaunchShape shape{dim3(plan.clusters * plan.cluster_size()), variant.threads(), shared_bytes,
                          plan.cluster_size()};
  if (SpecializedArguments::can_stand_for(args)) {
    launch(kernels_of(plan.variant).specialized, shape, stream, SpecializedArguments(args), maps);
  } else {
    launch(kernels_of(plan.variant).general, shape, stream, args, maps);
  }
}

}  // namespace fp8blk::sm90::fp8
