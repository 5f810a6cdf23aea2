#include "ops/product_mxfp4.h"

#include "ops/product.h"
#include "sm90/mxfp4_gemm/gemm.h"

namespace fp8blk::ops {
namespace {

namespace mxfp4 = sm90::mxfp4;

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

void run_product(Call& call, const GemmParams& params, const Expectation& expected, const Options& options) {
  const GemmShape& shape = params.shape;
  const mxfp4::Plan plan = mxfp4::plan_product(
      {shape, expected.batches, expected.rows, options.batch_invariant, call.sms(options)});
  const int64_t batches = shape.routing == Routing::kGrouped ? 1 : shape.batches;
  const int64_t groups = shape.k_blocks() * (kBlockK / shape.block_k);
  mxfp4::Tokens tokens{temporary_codes(call, batches, shape.m, shape.k),
                       call.temporary_scales(shape.m, batches * groups)};
  tokens.scales.batch_stride = groups * tokens.scales.column_stride;
  const int64_t sums = plan.exchanged_sums();
  mxfp4::launch_product(params, tokens, {temporary_array<float>(call, sums), sums}, plan, call.stream());
}

void run_experts(Call& call, const Layer& layer, const GemmParams& up, GemmParams& down,
                 const Options& options) {
  const Slots& slots = layer.slots;
  const int slot_count = slots.tokens * slots.top_k;
  const mxfp4::ExpertsPlan plan = mxfp4::plan_experts(
      {slots.tokens, slots.top_k, slots.experts, greatest(slots.experts, slots.mapped_ids), up.shape.k,
       down.shape.k, layer.activation.is_gated(), options.batch_invariant, call.sms(options)});
  const auto tokens_for = [&](int rows, const GemmShape& shape) {
    return mxfp4::Tokens{
        temporary_codes(call, 1, rows, shape.k),
        call.temporary(rows, round_up(shape.k_blocks(), mxfp4::kScaleRowMultiple), Element::kFloat32)};
  };
  int* numbers = temporary_array<int>(call, int64_t{2} + plan.most_slot_groups + slot_count);
  const mxfp4::Agenda agenda{numbers, temporary_array<mxfp4::SlotGroup>(call, plan.most_slot_groups),
                             numbers + 2, numbers + 2 + plan.most_slot_groups};
  Runs runs{};
  if (plan.sorts_first) {
    runs.used_rows = temporary_array<int>(call, 3 * least(slots.experts, slot_count) + 2);
    runs.list = runs.used_rows + 1, runs.alignment = 1;
  }
  const int64_t sums = plan.up.exchanged_sums() + plan.down.exchanged_sums();
  down.out = call.temporary(slot_count, down.shape.n, layer.x.element);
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
