// A mixture-of-experts layer. Its slots' products are made either by one kernel (sm90/fused_moe/) or by
// two grouped products, and are then combined.
#include "moe/moe.h"
#include "ops/boxing.h"
#include "ops/product.h"
#include "sm90/fused_moe/fused_moe.h"

namespace fp8blk::ops {
namespace {

template <class T>
T* temporary_array(Call& call, int64_t count) {
  static_assert(sizeof(T) == 4);
  return reinterpret_cast<T*>(call.temporary(1, count, Element::kInt32).data);
}

// Allocates a product's operand, and says how to quantize `x` into that operand.
QuantizeParams prepare(Call& call, Product& product, const Runs& runs, int slots, const View& x,
                       int64_t x_rows) {
  GemmParams& params = product.params;
  GemmShape& shape = params.shape;
  const BlockShape blocks{1, x_rows, shape.k, 1, shape.block_k};
  params.a = call.temporary(shape.m, shape.k, Element::kE4M3);
  params.a_scales = call.temporary_scales(shape.m, blocks.groups());
  params.rows = {reinterpret_cast<char*>(runs.list), 0, 0, sizeof(int), Element::kInt32};
  params.rows_are_settled = true;
  shape.listed_runs = least(shape.batches, slots);
  product.expect(slots, ceil_div(slots, shape.batches));
  return {blocks, x, params.a, params.a_scales, ScaleFormat::kFloat32, kDefaultEps, /*before_gemm=*/true};
}

struct Layer {
  Slots slots;
  View x;
  Activation activation;
  bool weight_on_input;
};

// Five launches: sort, quantize, multiply, activate and quantize, multiply. With many rows the first product
// also activates and quantizes.
void run_grouped_products(Call& call, const Layer& layer, Product& up, Product& down, int alignment) {
  const Slots& slots = layer.slots;
  const int slot_count = slots.tokens * slots.top_k, rows = up.params.shape.m;
  int* list = temporary_array<int>(call, 3 * least(slots.experts, slot_count) + 2);
  const Runs runs{list + 1, list, layer.weight_on_input ? temporary_array<float>(call, rows) : nullptr,
                  alignment};
  const QuantizeParams tokens = prepare(call, up, runs, slot_count, layer.x, slots.tokens);
  const auto result_of = [&](const Product& product) {
    return call.temporary(rows, product.params.shape.n, layer.x.element, /*dense=*/true);
  };
  const bool swiglu = layer.activation == Activation::kSilu && up.take_swiglu(layer.x.element);
  const View gate_and_up = swiglu ? View{} : result_of(up);
  const QuantizeParams hidden = prepare(call, down, runs, slot_count, gate_and_up, rows);
  up.params.out = swiglu ? hidden.codes : gate_and_up, down.params.out = result_of(down);
  up.params.swiglu.scales = hidden.scales, up.params.swiglu.row_factors = runs.row_weights;

  launch_sort_slots(slots, runs, call.stream());
  launch_quantize_to_slots(slots, tokens, call.stream());
  up.run();
  if (!swiglu)
    launch_swiglu_quantize({hidden, layer.activation, {}, runs.used_rows, runs.row_weights}, call.stream());
  down.run();
}

bool suits_fused_experts(const Call& call, const Layer& layer, const GemmShape& up, const GemmShape& down) {
  constexpr int kMostColumns = 1 << 16;  // offsets into the codes then fit 32 bits
  const int slot_count = layer.slots.tokens * layer.slots.top_k;
  return call.architecture() == 90 && bytes_of(layer.x.element) == 2 && layer.x.has_aligned_rows(2) &&
         up.block_k == kBlockK && up.block_n % kBlockK == 0 && down.block_n % kBlockK == 0 &&
         up.k % kBlockK == 0 && up.n % (2 * kBlockK) == 0 && greatest(up.k, up.n) <= kMostColumns &&
         slot_count <= sm90::fused_moe::kMaxSlots &&
         slot_count <= sm90::fused_moe::kMaxGroupSlots * layer.slots.experts;
}

void run_fused_experts(Call& call, const Layer& layer, GemmParams& up, GemmParams& down,
                       const Options& options) {
  using namespace sm90::fused_moe;
  const Slots& slots = layer.slots;
  const int slot_count = slots.tokens * slots.top_k;
  const auto allocate_tokens = [&](GemmParams& params, int rows) {
    params.a = call.temporary(rows, params.shape.k, Element::kE4M3);
    params.a_scales =
        call.temporary(rows, round_up(params.shape.k_blocks(), kScaleRowMultiple), Element::kFloat32);
  };
  allocate_tokens(up, slots.tokens), allocate_tokens(down, slot_count);
  down.out = call.temporary(slot_count, down.shape.n, layer.x.element);
  auto* agenda = reinterpret_cast<Agenda*>(call.temporary(1, agenda_bytes(slots), Element::kE4M3).data);
  launch_experts(
      {slots, layer.x, up, down, agenda, layer.activation, layer.weight_on_input, call.sms(options)},
      call.stream());
}

Tensor moe(Call& call, const Tensor& x, const Tensor& w13, const Tensor& w13_scales, const Tensor& w2,
           const Tensor& w2_scales, const Tensor& topk_ids, const Tensor& topk_weights, BlockSize block,
           std::string_view activation, double routed_scaling_factor, bool weight_on_input,
           const std::optional<Tensor>& w13_bias, const std::optional<Tensor>& w2_bias,
           std::optional<double> swiglu_limit, double swiglu_alpha, double swiglu_beta,
           std::string_view scale_format, const std::optional<Tensor>& expert_map, bool combine,
           Options options) {
  if ((activation != "silu" && activation != "gelu") || expert_map || w13_bias || w2_bias ||
      scale_format != "fp32" || swiglu_limit || swiglu_alpha != 1 || swiglu_beta != 0)
    throw Unsupported("the native kernels lack this activation; use backend='auto'");
  require(x.dtype().is_float() && x.dim() == 2 && w13.dim() == 3);
  require_weight(w13, w13_scales, x, block);
  require(w13.size(1) % 2 == 0 && w2.dtype().is(Element::kE4M3));
  require_shape(w2, std::array{w13.size(0), w13.size(2), w13.size(1) / 2});
  require_weight_scales(w2_scales, w2, block);
  require(topk_ids.dtype().is(Element::kInt32) || topk_ids.dtype().is(Element::kInt64));
  require(topk_ids.dim() == 2 && topk_ids.size(0) == x.size(0) && topk_weights.dtype().is_float());
  require_shape(topk_weights, topk_ids.sizes());
  require_strip_group(block.columns, "block_size[1]");
  if (w13.size(0) > kMaxExperts) {
    throw Unsupported("w13 has " + std::to_string(w13.size(0)) + " experts, expected at most " +
                      std::to_string(kMaxExperts) +
                      " on CUDA; call moe on slices of the experts and add the results");
  }

  const int slot_count = dimension(topk_ids.numel(), "T * top_k");
  const int most_runs = least<int64_t>(w13.size(0), slot_count);
  // TMA can load the scales of rows that start at a multiple of 4, which is worth the gaps for long runs.
  const int alignment = slot_count >= 16 * int64_t{most_runs} && slot_count < 1 << 29 ? 4 : 1;
  const int rows = round_up(slot_count + most_runs * (alignment - 1), alignment);
  Product up(call, Routing::kGrouped, rows, w13, w13_scales, block, options);
  Product down(call, Routing::kGrouped, rows, w2, w2_scales, block, options);
  Tensor out = combine ? call.empty(x.sizes(), x.element())
                       : call.empty(std::array{x.size(0), topk_ids.size(1), x.size(1)}, x.element());
  if (out.numel() == 0) return out;
  if (rows == 0 || w13.numel() == 0) {
    out.zero();
    return out;
  }

  const cudaStream_t stream = call.stream();
  const Layer layer{{int(x.size(0)), int(topk_ids.size(1)), int(w13.size(0)), call.view(topk_ids),
                     call.view(topk_weights), temporary_array<int>(call, slot_count)},
                    call.view(x),
                    activation == "silu" ? Activation::kSilu : Activation::kGelu,
                    weight_on_input};
  const View result = call.view(out, 2);
  if (suits_fused_experts(call, layer, up.params.shape, down.params.shape)) {
    run_fused_experts(call, layer, up.params, down.params, options);
  } else {
    run_grouped_products(call, layer, up, down, alignment);
  }
  launch_combine_slots(
      layer.slots,
      {down.params.out, result, down.params.shape.n, float(routed_scaling_factor), !weight_on_input, combine},
      stream);
  return out;
}

using Optional = const std::optional<Tensor>&;
using Given = const Tensor&;
using Name = std::string_view;

[[noreturn]] void leave_to_python() { throw Unsupported("it has no native kernel; use backend='auto'"); }

void _moe_into(Call&, Given, Given, Given, Given, Given, Given, Given, Given, BlockSize, Name, double, bool,
               Optional, Optional, std::optional<double>, double, double, Name, Optional, bool, Options) {
  leave_to_python();
}

std::array<Tensor, 2> route(Call&, Given, int64_t, Name, bool, Optional, std::optional<int64_t>,
                            std::optional<int64_t>, Optional) {
  leave_to_python();
}

Tensor routed_moe(Call&, Given, Given, Given, Given, Given, Given, int64_t, Optional, bool, Name, bool,
                  Optional, std::optional<int64_t>, std::optional<int64_t>, Optional, BlockSize, Name, double,
                  bool, Optional, Optional, std::optional<double>, double, double, Name, Optional, Options) {
  leave_to_python();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, moe);
  FP8BLK_IMPLEMENT(library, _moe_into);
  FP8BLK_IMPLEMENT(library, route);
  FP8BLK_IMPLEMENT(library, routed_moe);
}

}  // namespace fp8blk::ops
