#include "ops/product_mxfp4.h"

#include <utility>

#include "ops/product.h"
#include "sm90/fp8_gemm/gemm.h"
#include "sm90/mxfp4_gemm/decode/gemm.h"
#include "sm90/mxfp4_gemm/prefill/gemm.h"
#include "sm90/mxfp4_gemm/prefill_moe/moe.h"

namespace fp8blk::ops {
namespace {

namespace mxfp4 = sm90::mxfp4;
namespace decode = mxfp4::decode;
namespace prefill = mxfp4::prefill;
namespace prefill_moe = mxfp4::prefill_moe;

void require_support(const Call& call, const Tensor& scales, const Options& options) {
  if (call.architecture() != 90 || options.backend == Backend::kCutlass)
    throw Unsupported("the weight is MXFP4, for which only sm90 has a native kernel; use backend='auto'");
  if (scales.dtype().is_float()) {
    throw Unsupported(
        "the MXFP4 weight's scales are floats, expected exponent bytes for the native kernel; "
        "pack them with fp8blk.pack_weight_scales, or use backend='auto'");
  }
}

template <class T>
T* temporary_array(Call& call, int64_t count) {
  return count == 0 ? nullptr
                    : reinterpret_cast<T*>(call.temporary(1, count * sizeof(T), Element::kE4M3).data);
}

View temporary_codes(Call& call, int64_t batches, int64_t rows, int k) {
  return call.temporary_batch(batches, rows, round_up(int64_t{k}, kBlockK), Element::kE4M3);
}

int token_batches(const GemmShape& shape) { return shape.routing == Routing::kGrouped ? 1 : shape.batches; }

// Memory for so many scales of each token, in the "tma" layout.
View temporary_scales(Call& call, const GemmShape& shape, int64_t groups) {
  View scales = call.temporary_scales(shape.m, token_batches(shape) * groups);
  scales.batch_stride = groups * scales.column_stride;
  return scales;
}

mxfp4::Tokens temporary_tokens(Call& call, const GemmShape& shape) {
  return {temporary_codes(call, token_batches(shape), shape.m, shape.k),
          temporary_scales(call, shape, shape.k_blocks() * (kBlockK / shape.block_k))};
}

// For prepare.cu to fill.
mxfp4::Tokens reordered_tokens(Call& call, const GemmParams& params, int row_multiple = 1) {
  GemmShape shape = params.shape;
  shape.m = round_up(shape.m, row_multiple);
  mxfp4::Tokens tokens = temporary_tokens(call, shape);
  if (params.a_scales.data == nullptr) {
    tokens.shift = mxfp4::kScaleShift;
  } else if (shape.block_k == kBlockK) {
    tokens.largest_scales = temporary_scales(call, shape, 1);
  }
  return tokens;
}

prefill::RowTiles list_row_tiles(Call& call, const GemmParams& params) {
  const GemmShape& shape = params.shape;
  if (shape.routing == Routing::kDense) return {};
  const int capacity = token_batches(shape) * (shape.m / prefill::kTokens) +
                       (shape.listed_runs > 0 ? shape.listed_runs : shape.batches);
  const prefill::RowTiles tiles{temporary_array<prefill::RowTile>(call, capacity),
                                temporary_array<int>(call, prefill::RowTiles::kCounters), capacity};
  prefill::launch_list_row_tiles(params, tiles, call.stream());
  return tiles;
}

prefill::Preparation make_records(Call& call, const GemmParams& params, bool is_settled,
                                  int* redo = nullptr) {
  const prefill::Preparation preparation{
      .records = temporary_array<prefill::ExponentRecord>(call, prefill::count_records(params.shape)),
      .redo = redo};
  prefill::launch_make_records(params, preparation, is_settled, call.stream());
  return preparation;
}

// Its results are right but for the weights that it marks in `preparation.redo`.
void run_on_fp8_kernel(Call& call, const GemmParams& params, const prefill::Preparation& preparation,
                       const Options& options) {
  GemmParams fp8 = params;
  GemmShape& shape = fp8.shape;
  shape.block_n = prefill::kWeights, shape.repeats_scales = false;
  fp8.w = call.temporary(shape.n, shape.k, Element::kE4M3);
  fp8.w_scales = call.temporary(ceil_div(shape.n, shape.block_n), shape.k_blocks(), Element::kFloat32);
  prefill::launch_upconvert(params, preparation, fp8.w, fp8.w_scales, call.stream());
  const sm90::fp8::Request request{.shape = shape, .expected_m = shape.m, .num_sms = options.num_sms};
  sm90::fp8::launch_gemm(fp8, sm90::fp8::Planner::cached(request, call.capacity()), call.stream());
}

// The prefill kernel takes codes as they lie, and scales that TMA can load.
void run_prefill_product(Call& call, GemmParams params, const prefill::Plan& plan, const Options& options) {
  const GemmShape& shape = params.shape;
  const int batches = token_batches(shape);
  const bool has_scales = params.a_scales.data != nullptr;
  if (params.a.element != Element::kE4M3) {
    const View x = std::exchange(params.a, temporary_codes(call, batches, shape.m, shape.k));
    if (!has_scales) params.a_scales = temporary_scales(call, shape, shape.k_blocks());
    (has_scales ? launch_quantize_with_scale : launch_quantize)({{batches, shape.m, shape.k, 1, kBlockK},
                                                                 x,
                                                                 params.a,
                                                                 params.a_scales,
                                                                 params.scale_format,
                                                                 kDefaultEps},
                                                                call.stream());
  }
  if (has_scales && !prefill::takes_scales(params.a_scales, shape.m)) {
    const View given = std::exchange(params.a_scales, temporary_scales(call, shape, shape.k_blocks()));
    launch_convert_scales({batches, shape.m, shape.k_blocks()}, given, params.a_scales, nullptr,
                          call.stream());
  }
  int* redo =
      plan.takes_fp8_kernel ? temporary_array<int>(call, 1 + prefill::tiles_across(shape) / 2) : nullptr;
  prefill::Preparation preparation = make_records(call, params, /*is_settled=*/!has_scales, redo);
  preparation.tiles = list_row_tiles(call, params);
  if (plan.takes_fp8_kernel) run_on_fp8_kernel(call, params, preparation, options);
  prefill::launch_product(params, plan, preparation, call.stream());
}

void run_product(Call& call, const GemmParams& params, const Expectation& expected, const Options& options) {
  const GemmShape& shape = params.shape;
  const mxfp4::Request request{
      shape, expected.batches, expected.rows, options.batch_invariant, call.sms(options), call.capacity()};
  const decode::Plan few = decode::plan_product(request);
  const prefill::Plan many = prefill::plan_product(request);
  if (few.microseconds < many.microseconds) {  // where it serves, it is always ahead of the general kernel
    const int tile_scales = decode::kVariants[few.variant].scales();
    return decode::launch_product(params, reordered_tokens(call, params, tile_scales), few, call.stream());
  }
  const mxfp4::Plan plan = mxfp4::plan_product(request);
  if (many.microseconds < plan.microseconds) return run_prefill_product(call, params, many, options);
  const int64_t sums = plan.exchanged_sums();
  mxfp4::launch_product(params, reordered_tokens(call, params), {temporary_array<float>(call, sums), sums},
                        plan, call.stream());
}

Runs temporary_runs(Call& call, const Slots& slots) {
  int* numbers = temporary_array<int>(call, 3 * least(slots.experts, slots.tokens * slots.top_k) + 2);
  return {numbers + 1, numbers, nullptr, nullptr, /*alignment=*/1};
}

void run_prefill_moe(Call& call, const Layer& layer, GemmParams up, GemmParams& down,
                     const prefill_moe::Plan& plan) {
  using namespace prefill_moe;
  const Slots& slots = layer.slots;
  const int slot_count = slots.tokens * slots.top_k;
  const int rows = round_up(slot_count + slots.experts * (kRowMultiple - 1), kRowMultiple);
  Runs runs = temporary_runs(call, slots);
  runs.alignment = kRowMultiple;
  if (layer.weight_on_input) runs.row_weights = temporary_array<float>(call, rows);
  up.shape.swiglu = true;
  down.shape.m = rows, down.out = call.temporary(rows, down.shape.n, layer.x.element);
  const auto product = [&](const GemmParams& params, int rows_of_codes) {
    const int64_t blocks = params.shape.k_blocks();
    return prefill_moe::Product{params,
                                {temporary_array<char>(call, rows_of_codes * blocks * kBlockK),
                                 temporary_array<float>(call, rows * blocks), rows},
                                temporary_array<char>(call, records_bytes(params.shape))};
  };
  const Agenda agenda{temporary_array<RowTile>(call, slots.experts + slot_count / plan.tile_rows),
                      temporary_array<int>(call, Agenda::kCounters)};
  prefill_moe::launch_experts({layer, product(up, plan.gathers ? slots.tokens : rows), product(down, rows),
                               runs, agenda, temporary_array<int>(call, plan.gathers ? rows : 0)},
                              plan, call.stream());
}

void run_experts(Call& call, const Layer& layer, const GemmParams& up, GemmParams& down,
                 const Options& options) {
  const Slots& slots = layer.slots;
  const int slot_count = slots.tokens * slots.top_k, sms = call.sms(options);
  const mxfp4::ExpertsRequest request{slots.tokens,
                                      slots.top_k,
                                      slots.experts,
                                      greatest(slots.experts, slots.mapped_ids),
                                      up.shape.k,
                                      down.shape.k,
                                      layer.activation.is_gated(),
                                      options.batch_invariant,
                                      sms,
                                      least(call.capacity().clusters[2], sms / 2)};
  if (const auto many = prefill_moe::plan_experts(request))
    return run_prefill_moe(call, layer, up, down, *many);
  down.out = call.temporary(slot_count, down.shape.n, layer.x.element);
  const mxfp4::ExpertsPlan plan = mxfp4::plan_experts(request);
  const auto tokens_for = [&](int rows, const GemmShape& shape) {
    return mxfp4::Tokens{
        temporary_codes(call, 1, rows, shape.k),
        call.temporary(rows, round_up(shape.k_blocks(), mxfp4::kScaleRowMultiple), Element::kFloat32),
        mxfp4::kScaleShift};
  };
  int* numbers = temporary_array<int>(call, int64_t{2} + plan.most_slot_groups + slot_count);
  const mxfp4::Agenda agenda{numbers, temporary_array<mxfp4::SlotGroup>(call, plan.most_slot_groups),
                             numbers + 2, numbers + 2 + plan.most_slot_groups};
  const Runs runs = plan.sorts_first ? temporary_runs(call, slots) : Runs{};
  const int64_t sums = plan.up.exchanged_sums() + plan.down.exchanged_sums();
  mxfp4::launch_experts({layer,
                         up,
                         down,
                         tokens_for(plan.sorts_tokens ? slot_count : slots.tokens, up.shape),
                         tokens_for(slot_count, down.shape),
                         runs,
                         agenda,
                         {temporary_array<float>(call, sums), sums}},
                        plan, call.stream());
}

}  // namespace

const FormatKernels kMxfp4Kernels{require_support, run_product, run_experts};

}  // namespace fp8blk::ops
