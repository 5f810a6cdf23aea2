// The slots' products are made either by one kernel (sm90/fused_moe/) or by two grouped products, and are
// then combined. One or two tokens may take sm90/few_tokens_moe/, which does all of that.
#include "ops/experts.h"

#include "ops/activation.h"
#include "sm90/few_tokens_moe/few_tokens_moe.h"
#include "sm90/fused_moe/fused_moe.h"

namespace fp8blk::ops {
namespace {

namespace few = sm90::few_tokens_moe;
namespace fused = sm90::fused_moe;

void run_router(Call& call, const Router* router) {
  if (router == nullptr) return;
  launch_router(router->product, call.stream());
  launch_route(router->route, call.stream());
}

// Allocates a product's operand, and says how to quantize `x` into that operand.
QuantizeParams prepare(Call& call, Product& product, const Runs& runs, const Layer& layer, const View& x,
                       int64_t x_rows) {
  GemmParams& params = product.params;
  GemmShape& shape = params.shape;
  const int slots = layer.slots.tokens * layer.slots.top_k;
  const BlockShape blocks{1, x_rows, shape.k, 1, shape.block_k};
  params.a = call.temporary(shape.m, shape.k, Element::kE4M3);
  params.a_scales = call.temporary_scales(shape.m, blocks.groups());
  params.rows = {reinterpret_cast<char*>(runs.list), 0, 0, sizeof(int), Element::kInt32};
  params.rows_are_settled = true;
  shape.listed_runs = least(shape.batches, slots);
  product.expect(slots, ceil_div(slots, greatest(shape.batches, layer.slots.mapped_ids)));
  return {blocks, x, params.a, params.a_scales, layer.scale_format, kDefaultEps, /*before_gemm=*/true};
}

// Five launches: sort, quantize, multiply, activate and quantize, multiply. With many rows the first product
// also activates and quantizes.
void run_grouped_products(Call& call, const Layer& layer, Product& up, Product& down, int alignment) {
  const Slots& slots = layer.slots;
  const int rows = up.params.shape.m;
  int* list = temporary_array<int>(call, 3 * least(slots.experts, slots.tokens * slots.top_k) + 2);
  Runs runs{list + 1, list, layer.weight_on_input ? temporary_array<float>(call, rows) : nullptr, nullptr,
            alignment};
  const QuantizeParams tokens = prepare(call, up, runs, layer, layer.x, slots.tokens);
  const auto result_of = [&](const Product& product) {
    return call.temporary(rows, product.params.shape.n, layer.x.element, /*dense=*/true);
  };
  const bool in_epilogue =
      layer.activation.is_gated() && down.params.shape.block_k == kBlockK && up.take_swiglu(layer.x.element);
  if (!in_epilogue && layer.up_bias.data != nullptr) runs.row_experts = temporary_array<int>(call, rows);
  const View gate_and_up = in_epilogue ? View{} : result_of(up);
  const QuantizeParams hidden = prepare(call, down, runs, layer, gate_and_up, rows);
  up.params.out = in_epilogue ? hidden.codes : gate_and_up, down.params.out = result_of(down);
  up.params.swiglu = {hidden.scales,      runs.row_weights, layer.x.element,
                      layer.scale_format, layer.up_bias,    layer.activation};

  launch_sort_slots(slots, runs, call.stream());
  launch_quantize_to_slots(slots, tokens, call.stream());
  up.run();
  if (!in_epilogue) {
    launch_swiglu_quantize({hidden,
                            layer.activation,
                            {},
                            runs.used_rows,
                            runs.row_weights,
                            layer.up_bias,
                            runs.row_experts,
                            slots.experts},
                           call.stream());
  }
  down.run();
}

// What both of Hopper's kernels for whole layers need.
bool is_regular(const Call& call, const Layer& layer, const GemmShape& up, const GemmShape& down) {
  const auto suits = [](const GemmShape& shape) {
    return shape.k % 16 == 0 && (shape.block_k >= kBlockK || shape.block_k < shape.k);
  };
  return call.architecture() == 90 && bytes_of(layer.x.element) == 2 && layer.x.has_aligned_rows(2) &&
         suits(up) && suits(down);
}

int all_experts(const Slots& slots) { return greatest(slots.experts, slots.mapped_ids); }

// Whether the fused experts' first product would leave most SMs idle.
bool has_few_tokens(const Slots& slots, const GemmShape& up, const GemmShape& down) {
  constexpr int kMostTokens = 2, kMostTiles = 24;
  return slots.tokens <= kMostTokens && slots.top_k <= few::kMaxTopK && up.k <= few::kMaxColumns &&
         slots.tokens * slots.top_k * down.k_blocks() <= kMostTiles && few::takes(up) && few::takes(down);
}

void run_few_tokens(Call& call, const Layer& layer, GemmParams& up, const GemmParams& down,
                    const CombineParams& combine, const Router* router) {
  up.out = call.temporary(layer.slots.tokens * layer.slots.top_k, up.shape.n, layer.x.element);
  const bool routes_inside = router != nullptr && router->route.experts <= few::kMaxSelfRoutedExperts;
  routes_inside ? launch_router(router->product, call.stream()) : run_router(call, router);
  few::launch_experts({layer, up, down, combine, routes_inside ? &router->route : nullptr}, call.stream());
}

bool suits_fused_experts(const Slots& slots, const GemmShape& up, const GemmShape& down) {
  constexpr int kMostColumns = 1 << 16;  // offsets into the codes then fit 32 bits
  const int slot_count = slots.tokens * slots.top_k;
  // Each slot group is a pass over its expert's weights. Narrow experts can afford more: their grouped
  // products spend most of their time on moving tokens.
  const int passes = (down.k <= 2 * kBlockK ? 4 : 2) / fused::parts_of(down);
  return greatest(up.k, down.k) <= kMostColumns && slot_count <= fused::kMaxSlots &&
         slot_count <= greatest(passes, 1) * fused::kMaxGroupSlots * all_experts(slots);
}

bool can_route_inside(const Layer& layer, const Router& router, const GemmShape& up, const GemmShape& down,
                      int cluster) {
  const RouteParams& route = router.route;
  return router.product.suits_tensor_cores() && fused::has_plain_blocks(up, down) && !layer.weight_on_input &&
         (fused::routes_itself(route) || route.tokens <= cluster * fused::kMaxTokensOfRoutingCta) &&
         route.experts <= fused::kMaxSelfRoutedExperts;
}

void run_fused_experts(Call& call, const Layer& layer, GemmParams& up, GemmParams& down, const Router* router,
                       const Options& options) {
  const Slots& slots = layer.slots;
  const int slot_count = slots.tokens * slots.top_k;
  const auto allocate_tokens = [&](GemmParams& params, int rows) {
    const int blocks = params.shape.k_blocks(), scales = blocks * fused::parts_of(params.shape);
    params.a = call.temporary(rows, blocks * kBlockK, Element::kE4M3);
    params.a_scales = call.temporary(rows, round_up(scales, fused::kScaleRowMultiple), Element::kFloat32);
  };
  allocate_tokens(up, slots.tokens), allocate_tokens(down, slot_count);
  down.out = call.temporary(slot_count, down.shape.n, layer.x.element);
  const View unscaled = fused::has_whole_rows(down.shape)
                            ? call.temporary(slot_count, down.a.row_stride, Element::kFloat32)
                            : View{};
  auto* agenda =
      reinterpret_cast<fused::Agenda*>(call.temporary(1, fused::agenda_bytes(slots), Element::kE4M3).data);
  int cluster = kMaxCluster;
  while (cluster > 1 && call.capacity().clusters[cluster] == 0) --cluster;
  const bool routes_inside =
      router != nullptr && can_route_inside(layer, *router, up.shape, down.shape, cluster);
  if (!routes_inside) run_router(call, router);
  fused::launch_experts(
      {layer, up, down, unscaled, agenda, routes_inside ? router : nullptr, call.sms(options), cluster},
      call.stream());
}

}  // namespace

ExpertArguments::ExpertArguments(const Tensor& x, const Tensor& w13, const Tensor& w13_scales,
                                 const Tensor& w2, const Tensor& w2_scales, BlockSize block,
                                 std::string_view activation_name, double routed_scaling_factor,
                                 bool weight_on_input, const std::optional<Tensor>& w13_bias,
                                 const std::optional<Tensor>& w2_bias, std::optional<double> swiglu_limit,
                                 double swiglu_alpha, double swiglu_beta, std::string_view scale_format,
                                 const std::optional<Tensor>& expert_map, Options options)
    : x(x),
      w13(w13),
      w13_scales(w13_scales),
      w2(w2),
      w2_scales(w2_scales),
      block(block),
      activation(parse_activation(activation_name, swiglu_limit, swiglu_alpha, swiglu_beta)),
      routed_scaling_factor(routed_scaling_factor),
      weight_on_input(weight_on_input),
      w13_bias(w13_bias),
      w2_bias(w2_bias),
      scale_format(parse_scale_format(scale_format)),
      expert_map(expert_map),
      options(options) {
  require(x.dtype().is_float() && x.dim() == 2 && w13.dim() == 3);
  require_weight(w13, w13_scales, x, block);
  require(w13.size(1) % activation.inputs() == 0 && &format_of(w2) == &format_of(w13) && w2.dim() == 3);
  require(weight_shape(w2) == Shape{w13.size(0), x.size(1), w13.size(1) / activation.inputs()});
  require_weight_scales(w2_scales, w2, block);
  for (const auto& [bias, w] : {std::tie(w13_bias, w13), std::tie(w2_bias, w2)}) {
    require(!bias || bias->dim() == 2);
    require_bias(bias, w);
  }
  require(!expert_map || (expert_map->dtype().is(Element::kInt32) && expert_map->dim() == 1));
}

void ExpertArguments::require_kernels(int64_t top_k) const {
  dimension(x.size(0) * top_k, "T * top_k");
  require_activation_group(block.columns, "block_size[1]");
  if (w13.size(0) > kMaxExperts) {
    throw Unsupported("w13 has " + std::to_string(w13.size(0)) + " experts, expected at most " +
                      std::to_string(kMaxExperts) +
                      " on CUDA; call moe on slices of the experts and add the results");
  }
}

void run_experts(Call& call, const ExpertArguments& experts, const Choices& choices, Tensor& out,
                 bool combine) {
  const Tensor &x = experts.x, &w13 = experts.w13;
  const int slot_count = x.size(0) * choices.top_k;
  const int most_runs = least<int64_t>(w13.size(0), slot_count);
  // TMA can load the scales of rows that start at a multiple of 4, which is worth the gaps for long runs.
  const int alignment = slot_count >= 16 * int64_t{most_runs} && slot_count < 1 << 29 ? 4 : 1;
  const int rows = round_up(slot_count + most_runs * (alignment - 1), alignment);
  Product up(call, Routing::kGrouped, rows, w13, experts.w13_scales, experts.block, experts.options);
  Product down(call, Routing::kGrouped, rows, experts.w2, experts.w2_scales, experts.block, experts.options);
  if (out.numel() == 0) return;
  const int mapped_ids =
      experts.expert_map ? dimension(experts.expert_map->size(0), "the length of expert_map") : 0;
  if (most_runs == 0 || (experts.expert_map && mapped_ids == 0)) return out.zero();
  if (w13.numel() == 0) {
    if (experts.w2_bias) throw Unsupported("w2_bias is given for experts with no width; use backend='auto'");
    return out.zero();
  }

  const cudaStream_t stream = call.stream();
  const Layer layer{
      {int(x.size(0)), int(choices.top_k), int(w13.size(0)), choices.ids, choices.weights,
       temporary_array<int>(call, slot_count), call.view(experts.expert_map), mapped_ids},
      call.view(x),
      experts.activation,
      call.view(experts.w13_bias),
      call.view(experts.w2_bias),
      experts.scale_format == ScaleFormat::kFloat32 ? ScaleFormat::kFloat32 : ScaleFormat::kPowerOfTwo,
      experts.weight_on_input};
  CombineParams combining{{},
                          *out.view(2),
                          down.params.shape.n,
                          float(experts.routed_scaling_factor),
                          !layer.weight_on_input,
                          combine,
                          layer.down_bias};
  const GemmShape &up_shape = up.params.shape, &down_shape = down.params.shape;
  const FormatKernels* format_kernels = format_of(w13).kernels;
  const bool regular = format_kernels == nullptr && is_regular(call, layer, up_shape, down_shape);
  if (regular && experts.options.num_sms == 0 && has_few_tokens(layer.slots, up_shape, down_shape))
    return run_few_tokens(call, layer, up.params, down.params, combining, choices.router);
  if (format_kernels != nullptr && bytes_of(x.element()) == 2) {
    run_router(call, choices.router);
    format_kernels->run_experts(call, layer, up.params, down.params, experts.options);
  } else if (regular && suits_fused_experts(layer.slots, up_shape, down_shape)) {
    run_fused_experts(call, layer, up.params, down.params, choices.router, experts.options);
  } else {
    run_router(call, choices.router);
    run_grouped_products(call, layer, up, down, alignment);
  }
  combining.products = down.params.out, combining.product_rows = down.params.shape.m,
  combining.slots_are_settled = true;
  launch_combine_slots(layer.slots, combining, stream);
}

}  // namespace fp8blk::ops
