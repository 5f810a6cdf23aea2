// The two kernels of a layer of few tokens.
//
//   kernel   a CTA has                                  and does
//   up       one slot, and 64 rows of its weight        quantizes the token, multiplies, stores gate and up
//   down     one token, and 16 rows for each slot       activates and quantizes, multiplies, sums the slots
//
// The second starts as soon as the first has passed its wait and stored any choices that it made. All that
// came earlier is then complete, so the second loads its weights before its own wait.
#include "common/tensor_map.h"
#include "moe/activate_slot.cuh"
#include "moe/expert_ids.cuh"
#include "moe/route.cuh"
#include "sm90/few_tokens_moe/product.cuh"

namespace fp8blk::sm90::few_tokens_moe {
namespace {

constexpr int kUpThreads = 128;

struct UpArguments {
  Product product;
  Layer layer;
  View gate_and_up;
  RouteParams route;  // unless it has no tokens
};

struct DownArguments {
  Product product;
  Layer layer;
  CombineParams combine;  // its products are gate and up
};

FP8BLK_HOST_DEVICE int shared_bytes_of(const Product& product) {
  return product.control_at + sizeof(Control);
}

__device__ __forceinline__ int expert_of(const Slots& slots, int token, int choice) {
  int expert[1];
  load_experts(slots, {slots.ids.at(0, token, choice)}, expert);
  return expert[0];
}

template <int kParts>
__global__ void __maxnreg__(96) multiply_up(const __grid_constant__ UpArguments args) {
  const Product& product = args.product;
  const Layer& layer = args.layer;
  const Slots& slots = layer.slots;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), choice = blockIdx.y, token = blockIdx.z;
  const int row = (4 * blockIdx.x + warp) * kWarpRows;
  const bool routes = args.route.tokens > 0;
  product.set_up(args);
  char* values = shared_bytes + shared_bytes_of(product);
  const auto wait_and_fetch_token = [&] {
    wait_for_previous_kernel();
    for (int byte = 16 * threadIdx.x; byte < 2 * product.k; byte += 16 * kUpThreads) {
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(values + byte)),
          "l"(layer.x.row(0, token) + byte)
          : "memory");
    }
  };
  int expert, own_choice;
  if (routes) {
    with_experts_per_lane<kMaxSelfRoutedExperts / 32>(args.route.experts, [&](auto per_lane) {
    // The first turn has no token. It brings the instructions into their cache while the logits are made.
#pragma unroll 1
      for (int turn = recomputed_from(0); turn < 2; ++turn) {
        own_choice = choose_experts<decltype(per_lane)::value>(args.route, turn == 0 ? -1 : token);
        if (turn == 0) wait_and_fetch_token();
      }
    });
    expert = __shfl_sync(~0u, own_choice, choice);
    if (slots.expert_map.data != nullptr) expert = mapped_expert(slots, expert);
  } else {
    wait_and_fetch_token();
    let_next_kernel_start();
    expert = expert_of(slots, token, choice);
  }
  expert = __shfl_sync(~0u, expert, 0);
  const WarpRows<kParts> rows(product, warp, row < product.n ? expert : -1, row);
  if (routes && blockIdx.x == 0 && choice == 0 && warp == kUpThreads / 32 - 1)
    store_choices(args.route, token, own_choice), __threadfence();
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  let_next_kernel_start();
  if (expert < 0) return;

  quantize_tokens<kParts>(product, product.blocks, layer.scale_format, [&](int, int column, Strip& strip) {
    to_floats(load_short_strip(values + 2 * column, column < product.k), layer.x.element, strip);
  });
  rows.stage_scales();
  const float sum = rows.multiply(0);
  if (row < product.n && lane_index() < kWarpRows)
    store_float(args.gate_and_up.at(0, token * slots.top_k + choice, row + lane_index()), layer.x.element,
                sum);
}

// Warps past the last slot's warpgroup only help with the activations.
template <int kParts>
__global__ void __maxnreg__(64) multiply_down(const __grid_constant__ DownArguments args) {
  const Product& product = args.product;
  const Layer& layer = args.layer;
  const Slots& slots = layer.slots;
  const CombineParams& combine = args.combine;
  Control& control = product.control();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), token = blockIdx.y, row = blockIdx.x * kWarpRows;
  const bool has_slot = warp < slots.top_k, multiplies = warp < round_up(slots.top_k, 4);
  const int expert = has_slot ? expert_of(slots, token, warp) : -1;
  const float weight =
      has_slot && combine.apply_weights
          ? load_float</*kPastL1=*/true>(slots.weights.at(0, token, warp), slots.weights.element)
          : 1;
  product.set_up(args);
  const WarpRows<kParts> rows(product, warp, expert, row, multiplies);
  const bool has_bias = combine.bias.data != nullptr && expert >= 0;
  const float bias =
      has_bias ? load_float</*kPastL1=*/true>(combine.bias.at(0, expert, row + lane_index() % kWarpRows),
                                              combine.bias.element)
               : -0.0f;
  if (has_slot && lane_index() == 0)
    control.experts[warp] = expert, control.weights[warp] = combine.factor * weight;
  rows.stage_scales();
  __syncthreads();

  wait_for_previous_kernel();
  let_next_kernel_start();
  const auto activations = [&](int choice, int column, Strip& values) {
    const int slot = token * slots.top_k + choice, its_expert = control.experts[choice];
    const char* gate = combine.products.row(0, slot) + 2 * column;
    activate_slot(layer, gate, gate + 2 * product.k, its_expert, slot, column,
                  its_expert >= 0 ? product.k : 0, values);
  };
  quantize_tokens<kParts>(product, slots.top_k * product.blocks, layer.scale_format, activations);
  if (multiplies) {
    const float sum = rows.multiply(warp);
    const Element element = layer.x.element;
    if (lane_index() < kWarpRows)
      control.results[warp][lane_index()] =
          __fadd_rn(bits_to_float(pack_pair(sum, 0, element), element), bias);
  }
  __syncthreads();

  if (lane_index() >= kWarpRows || warp >= (combine.sum ? 1 : slots.top_k)) return;
  float total = 0;
#pragma unroll 4
  for (int choice = warp; choice < (combine.sum ? slots.top_k : warp + 1); ++choice) {
    const float next = __fmaf_rn(control.results[choice][lane_index()], control.weights[choice], total);
    total = control.experts[choice] >= 0 ? next : total;
  }
  store_float(combine.out.at(0, combine.sum ? token : token * slots.top_k + warp, row + lane_index()),
              layer.x.element, total);
}

// For CTAs of `groups` warpgroups, which each have `turn` tokens and a ring of at most `ring` stages.
Product product_of(const GemmParams& params, int groups, int turn, int ring) {
  const GemmShape& shape = params.shape;
  Product product{};
  product.scales = params.w_scales;
  product.n = shape.n, product.k = shape.k, product.blocks = shape.k_blocks();
  product.stages = ceil_div(product.blocks, kStageBlocks), product.ring = least(ring, product.stages);
  product.steps = product.stages * kStageBlocks * fused_moe::parts_of(shape);
  product.box_warps = turn == 1 ? 4 : 1;
  product.turn = turn, product.group_lanes = least(shape.block_k, kBlockK) / kStrip;
  const int scale_bytes = 4 * groups * product.steps * sizeof(float);
  product.codes_at = groups * product.ring * kStageBytes;
  product.scales_at = product.codes_at + groups * turn * product.stages * kStageBlocks * kBlockK + 8 * kStrip;
  product.warp_scales_at = product.scales_at + scale_bytes;
  product.control_at = product.warp_scales_at + scale_bytes;
  product.by_block_n = Divisor(shape.block_n), product.by_block_k = Divisor(shape.block_k);
  product.by_blocks = Divisor(product.blocks);
  product.has_whole_rows = shape.block_k > kBlockK, product.scales_columns = shape.scales_columns();
  encode_tensor_map(
      product.weights, params.w,
      {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k, shape.n, shape.batches, kBlockK, kWarpRows * product.box_warps,
       CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B});
  return product;
}

template <int kParts>
void launch_both(const Params& params, cudaStream_t stream) {
  constexpr int kBytesInFlight =
      6 << 20;  // enough to keep DRAM busy, with room left for the second kernel's CTAs
  const Slots& slots = params.layer.slots;
  const dim3 slabs(ceil_div(params.up.shape.n, 4 * kWarpRows), slots.top_k, slots.tokens);
  const int ring =
      clamped<int64_t>(kBytesInFlight / (int64_t{slabs.x} * slabs.y * slabs.z * kStageBytes), 3, kMaxRing);
  const UpArguments up{product_of(params.up, 1, 1, ring), params.layer, params.up.out,
                       params.route != nullptr ? *params.route : RouteParams{}};
  launch(multiply_up<kParts>, {slabs, kUpThreads, shared_bytes_of(up.product) + 2 * up.product.k}, stream,
         up);

  // Two CTAs fit an SM, or one beside the first kernel's.
  const int groups = ceil_div(slots.top_k, 4);
  DownArguments down{product_of(params.down, groups, 4, greatest(6 / groups, 2)), params.layer,
                     params.combine};
  down.combine.products = params.up.out;
  const int strips = slots.top_k * down.product.blocks * kBlockK / kStrip;
  const int threads = 128 * greatest(groups, least(ceil_div(strips, 128), 3));
  launch(multiply_down<kParts>,
         {dim3(params.down.shape.n / kWarpRows, slots.tokens), threads, shared_bytes_of(down.product)},
         stream, down);
}

}  // namespace

void launch_experts(const Params& params, cudaStream_t stream) {
  const int parts = fused_moe::parts_of(params.up.shape);
  (parts == 1 ? launch_both<1> : parts == 2 ? launch_both<2> : launch_both<4>)(params, stream);
}

}  // namespace fp8blk::sm90::few_tokens_moe
