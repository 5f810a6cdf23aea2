#include "common/tensor_map.h"
#include "sm90/mxfp4_gemm/arguments.h"
#include "sm90/mxfp4_gemm/prepare.h"

namespace fp8blk::sm90::mxfp4 {
namespace {

constexpr int kLeastRowsToKeepWeights = 4;
constexpr int kLeastClaimBlocks = 4;  // finding a claim takes two trips to L2

// All but the tokens' map, and what only experts have.
Phase phase_of(const GemmParams& params, const Tokens& tokens, float* exchange, const Plan& plan) {
  const GemmShape& shape = params.shape;
  const Variant& variant = kVariants[plan.variant];
  Phase phase{};
  encode_tensor_map(phase.weight_map, params.w,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k / 2, shape.n, shape.batches, kBlockK / 2,
                     variant.weights() / 2, CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  phase.exponents = Exponents(params), phase.tokens = tokens, phase.bias = params.bias,
  phase.out = params.out;
  phase.n = shape.n, phase.blocks = shape.k_blocks();
  phase.tile_step = variant.weights(), phase.half_step = variant.weights() / 2;
  phase.exchange = exchange, phase.splits = plan.splits, phase.sums_in_part = plan.sums_in_part();
  phase.by_splits = Divisor(plan.splits);
  return phase;
}

void map_tokens(Phase& phase, int rows, int batches, int box_rows) {
  phase.box_rows = box_rows;
  encode_tensor_map(phase.token_map, phase.tokens.codes,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT8, int64_t{phase.blocks} * kBlockK, rows, batches, kBlockK,
                     box_rows, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
}

void map_out(Phase& phase, int rows, int batches, const Plan& plan) {
  const View& out = phase.out;
  phase.has_out_map = plan.variant == kWide128 && rows >= kStoreRows && bytes_of(out.element) == 2 &&
                      out.has_aligned_rows(2) && phase.n % 8 == 0;
  if (!phase.has_out_map) return;
  encode_tensor_map(phase.out_map, out,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT16, phase.n, rows, batches, kSlabRows, kStoreRows,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE});
}

// Where the GPU counts a tile's rows, they come in up to four boxes.
int ragged_box_rows(const Plan& plan) { return kVariants[plan.variant].tokens / 4; }

void cut_into_claims(Phase& phase, int columns, int slot_groups, const Plan& plan) {
  phase.tiles = ceil_div(columns, phase.tile_step);
  const int64_t tiles_in_cta = int64_t{slot_groups} * phase.tiles / plan.ctas;
  phase.tiles_in_claim =
      plan.splits > 1 ? 1 : clamped<int64_t>(tiles_in_cta / 3, 1, ceil_div(kLeastClaimBlocks, phase.blocks));
  phase.claims = ceil_div(phase.tiles, phase.tiles_in_claim) * plan.splits;
  phase.by_claims = Divisor(phase.claims);
}

void launch_kernel(const Arguments& args, const Plan& plan, cudaStream_t stream) {
  (kVariants[plan.variant].tokens > 64 ? launch_for_many_tokens : launch_for_few_tokens)(args, plan, stream);
}

}  // namespace

void launch_product(const GemmParams& params, const Tokens& tokens, const Exchange& exchange,
                    const Plan& plan, cudaStream_t stream) {
  constexpr int kRasterGroup = 8;
  const GemmShape& shape = params.shape;
  const bool dense = shape.routing == Routing::kDense;
  Arguments args{};
  Phase& phase = args.phases[kFirst] = phase_of(params, tokens, exchange.sums, plan);
  args.has_token_batches = shape.routing != Routing::kGrouped;
  map_tokens(phase, shape.m, args.has_token_batches ? shape.batches : 1,
             dense ? least(plan.tile_rows, shape.m) : ragged_box_rows(plan));
  map_out(phase, shape.m, args.has_token_batches ? shape.batches : 1, plan);
  args.scheduler = TileScheduler(shape, {plan.tile_rows, phase.tile_step, 1, 1, kRasterGroup}, params.rows);
  args.dense_tiles = dense ? args.scheduler.count_units(0, shape.batches) : 0;
  args.tile_rows = plan.tile_rows;
  launch_prepare_tokens(params, tokens, exchange, {}, stream);
  launch_kernel(args, plan, stream);
}

void launch_experts(const ExpertsParams& params, const ExpertsPlan& plan, cudaStream_t stream) {
  const Slots& slots = params.layer.slots;
  const int slot_count = slots.tokens * slots.top_k, likely_groups = plan.likely_slot_groups;
  Arguments args{};
  args.agenda = params.agenda, args.layer = params.layer, args.inner = params.down.shape.k;
  args.most_slot_groups = plan.most_slot_groups;
  args.by_top_k = Divisor(slots.top_k);
  Phase& up = args.phases[kFirst] = phase_of(params.up, params.tokens, params.exchange.sums, plan.up);
  up.out.element = params.layer.x.element;
  if (params.layer.activation.is_gated()) up.tile_step = kBlockK, up.half_step = args.inner;
  if (plan.sorts_tokens) map_tokens(up, slot_count, 1, ragged_box_rows(plan.up));
  cut_into_claims(up, args.inner, likely_groups, plan.up);
  Phase& down = args.phases[kSecond] =
      phase_of(params.down, params.hidden, params.exchange.sums + plan.up.exchanged_sums(), plan.down);
  map_tokens(down, slot_count, 1, ragged_box_rows(plan.down));
  cut_into_claims(down, down.n, likely_groups, plan.down);
  map_out(down, slot_count, 1, plan.down);
  // Rows that start within a line of L2, as gpt-oss's do, read it in up to three K blocks. Where the math is
  // slower than memory, a line that is marked to be dropped is gone before the last of them.
  if (slot_count >= kLeastRowsToKeepWeights * likely_groups) {
    up.keeps_weights = params.up.w.row_stride % kLineBytes != 0;
    down.keeps_weights = params.down.w.row_stride % kLineBytes != 0;
  }
  down.has_few_claims = int64_t{likely_groups} * down.claims <= plan.down.ctas * 3 / 2;
  launch_prepare_experts(params, plan, stream);
  launch_kernel(args, plan.up, stream);
}

}  // namespace fp8blk::sm90::mxfp4
