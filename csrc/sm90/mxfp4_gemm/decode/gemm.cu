#include "common/tensor_map.h"
#include "sm90/mxfp4_gemm/decode/kernel.cuh"

namespace fp8blk::sm90::mxfp4::decode {

void launch_product(const GemmParams& params, Tokens tokens, const Plan& plan, cudaStream_t stream) {
  const GemmShape& shape = params.shape;
  const Variant& variant = kVariants[plan.variant];
  const View& out = params.out;
  const int tile_rows = least(shape.m, variant.tokens), weights = plan.slabs * kSlabRows;
  Arguments args{};
  args.slabs = plan.slabs, args.parts = plan.parts, args.splits = plan.splits;
  args.m = shape.m, args.n = shape.n;
  args.pieces = {plan.pieces(), shape.k_blocks() / plan.pieces(), shape.k_blocks() % plan.pieces()};
  for (int warpgroup = 0; warpgroup < variant.warpgroups; ++warpgroup)
    args.part_numbers |= warpgroup / plan.slabs << 8 * warpgroup;
  args.layout = plan.layout, args.stages = plan.stages, args.window = plan.window;
  args.loaded_bytes = weights * kWeightBlockBytes + tile_rows * kBlockK + 4 * variant.scales();
  args.token_scales = tokens.scales.data, args.scale_stride = tokens.scales.column_stride;
  args.shifts_scales = tokens.shift > 0;
  args.largest_scales = reinterpret_cast<const float*>(tokens.largest_scales.data);
  args.exponents = Exponents(params), args.out = out, args.bias = params.bias;
  args.by_splits = Divisor(plan.splits), args.by_parts = Divisor(plan.parts);
  args.inbox_rows = plan.inbox_rows();
  args.stores_words = bytes_of(out.element) == 2 && shape.n % 4 == 0 &&
                      (reinterpret_cast<uintptr_t>(out.data) | out.row_stride) % 8 == 0;
  args.stores_from_registers = args.stores_words && plan.pieces() == 1;
  encode_tensor_map(args.weight_map, params.w,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k / 2, shape.n, 1, kWeightBlockBytes, weights,
                     CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  // TMA is slow to fill rows past the end with zeros, so the last tile loads the padding instead.
  const int mapped_rows = round_up(shape.m, tile_rows);
  encode_tensor_map(args.token_map, tokens.codes,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k_blocks() * kBlockK, mapped_rows, 1, kBlockK,
                     tile_rows, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  tokens.reorders_scales = true;
  launch_prepare_tokens(params, tokens, {}, args.pieces, stream);
  const dim3 grid(plan.splits, ceil_div(shape.n, weights), ceil_div(shape.m, variant.tokens));
  const int threads = 32 * (kMostParts + plan.math_warps());
  const auto launch_as = [&]<class T>(T) {
    launch(mxfp4_decode<T>, {grid, threads, plan.layout.total, plan.splits}, stream, args);
  };
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    ((plan.variant == kIndices ? launch_as(Traits<kIndices>{}) : void()), ...);
  }(std::make_integer_sequence<int, std::size(kVariants)>{});
}

}  // namespace fp8blk::sm90::mxfp4::decode
