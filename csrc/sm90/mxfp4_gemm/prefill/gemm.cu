#include "common/tensor_map.h"
#include "sm90/mxfp4_gemm/prefill/kernel.cuh"

namespace fp8blk::sm90::mxfp4::prefill {
namespace {

template <class T>
void launch_as(const Arguments& args, const Plan& plan, cudaStream_t stream) {
  launch(mxfp4_prefill<T>, {dim3(2 * plan.pairs), 32 * kWarps, sizeof(typename T::Shared), 2}, stream, args);
}

}  // namespace

void launch_product(const GemmParams& params, const Plan& plan, const Preparation& preparation,
                    cudaStream_t stream) {
  constexpr int kRasterGroup = 8;
  const GemmShape& shape = params.shape;
  Arguments args{};
  const RowTiles& tiles = preparation.tiles;
  args.records = preparation.records, args.redo = preparation.redo, args.tiles_across = tiles_across(shape),
  args.token_scales = params.a_scales, args.out = params.out;
  args.bias = params.bias;
  args.n = shape.n, args.m = shape.m, args.blocks = shape.k_blocks();
  args.has_token_batches = shape.routing != Routing::kGrouped;
  if (shape.routing == Routing::kDense) {
    args.tile_rows = plan.tile_rows;
    args.scheduler = TileScheduler(shape, {plan.tile_rows, kWeights, 1, 2, kRasterGroup}, {});
    args.dense_items = args.scheduler.count_units(0, shape.batches);
  } else {
    args.row_tiles = tiles.list, args.listed = tiles.counters + RowTiles::kListed;
    args.claims = tiles.counters + RowTiles::kClaims;
    args.items_across = args.tiles_across / 2, args.by_items_across = Divisor(args.items_across);
  }
  const int token_batches = args.has_token_batches ? shape.batches : 1;
  encode_tensor_map(args.weight_map, params.w,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k / 2, shape.n, shape.batches, kWeightBlockBytes,
                     kHalfRows, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  encode_tensor_map(args.token_map, params.a,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k, shape.m, token_batches, kBlockK, kSlabRows,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  if (bytes_of(params.out.element) != 2 || !params.out.has_aligned_rows(2) || shape.n % 8 != 0)
    return launch_as<Traits<false>>(args, plan, stream);
  encode_tensor_map(args.out_map, params.out,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT16, shape.n, shape.m, token_batches, kHalfRows, kStoreRows,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE});
  launch_as<Traits<true>>(args, plan, stream);
}

}  // namespace fp8blk::sm90::mxfp4::prefill
