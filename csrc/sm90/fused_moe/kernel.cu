// The fused experts' kernel. Persistent CTAs claim items in order: every slot group's tiles of the first
// product, and then every slot group's of the second. Only an item's tokens wait for earlier items, never its
// weights. Those items are in the hands of running CTAs, so the kernel needs no particular number of SMs.
//
//   warp        does                                                                   file
//   all         for `routed_moe` on few tokens: choose their experts                   routing.cuh
//   claiming    claims an item once the last one's loads are out, loads weights        feed.cuh
//   scale       loads the scales of plain blocks, or prefetches any others             feed.cuh
//   gather (2)  wait for the slot group's activations, load tokens and their scales    feed.cuh
//   math (8)    multiply, then activate and quantize, or store                         math.cuh, epilogue.cuh
//
//   buffer        is ready at                                           is free at
//   item          item_full: the claiming warp                          item_free: every other warp
//   stage         stage_full: TMA, the scale warp, each gather thread   stage_free: the math warps
//   its guess     guess_full: TMA, for a first item's weights           the claiming warp passes it on
//   activations   SlotGroup::activated, in global memory
#include <cutlass/arch/reg_reconfig.h>

#include "common/tensor_map.h"
#include "sm90/fused_moe/feed.cuh"
#include "sm90/fused_moe/math.cuh"
#include "sm90/fused_moe/prepare.h"

namespace fp8blk::sm90::fused_moe {
namespace {

// These leave room on the SM for a CTA of the kernels before and after.
constexpr int kMathRegisters = 168, kFeedRegisters = 48,
              kLaunchRegisters = (2 * kMathRegisters + kFeedRegisters) / 3;

constexpr int stage_bytes(int rows) { return 2 * kHalfBytes + rows * kBlockK; }
constexpr int shared_bytes_for(int rows) {
  return sizeof(Header) + kStages * stage_bytes(rows) + rows * kStagedPitch;
}

template <class Scales>
__global__ void __maxnreg__(kLaunchRegisters) fused_experts(const __grid_constant__ Arguments args) {
  constexpr bool kPlainBlocks = std::is_same_v<Scales, StagedScales>;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    Header& shared = header();
    for (int i = 0; i < kItemSlots; ++i)
      shared.item_full[i].init(1), shared.item_free[i].init(kThreads / 32 - 1);
    for (int i = 0; i < kStages; ++i)
      shared.stage_full[i].init(1 + kPlainBlocks + kGatherThreads), shared.stage_free[i].init(kMathWarps);
    for (const Barrier& barrier : shared.guess_full) barrier.init(1);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    for (const Phase& phase : args.phases) prefetch_descriptor(&phase.weights);
  } else if (threadIdx.x >= 64 && (threadIdx.x - 64) * 64 < sizeof(Arguments)) {
    // The first use of each line of the arguments misses the constant cache.
    *reinterpret_cast<volatile int*>(staged_tile(args) + 4 * threadIdx.x) =
        reinterpret_cast<const int*>(&args)[(threadIdx.x - 64) * 16];
  }
  if (warp == kMathWarps) header().choices.chosen[lane_index()] = 0;
  __syncthreads();
  const bool routes = kPlainBlocks && args.route.tokens > 0;
  int claimed = 0;
  const auto claim_first_item = [&] {
    if (warp == kMathWarps) claimed = claim_item(args);
  };
  if (routes) route_tokens(args, warp, claim_first_item);
  if (warp >= kMathWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kFeedRegisters>();
    const bool guesses = kPlainBlocks && args.guessed_items > 0;
    if (guesses && warp == kMathWarps) claim_first_item(), load_guessed_weights(args, claimed);
    if (!routes) wait_for_previous_kernel();
    if (!routes && !guesses) claim_first_item();
    if (warp == kMathWarps) {
      claim_items_and_load_weights(args, routes, claimed);
    } else if (warp == kMathWarps + 1) {
      kPlainBlocks ? load_weight_scales(args) : prefetch_weight_scales(args);
    } else {
      gather_tokens(args, Scales::kParts, threadIdx.x % kGatherThreads);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kMathRegisters>();
    if (routes) {
      store_routes(args, warp), meet_math_warps();
    } else {
      wait_for_previous_kernel();
    }
    let_next_kernel_start();
    compute_items<Scales>(args, warp);
  }
}

Phase phase_of(const GemmParams& params, bool is_gated, int slots_in_row) {
  const GemmShape& shape = params.shape;
  const int tiles = ceil_div(shape.n, kTileRows);
  Phase phase{{},
              params.w_scales,
              params.a,
              params.a_scales,
              shape.n,
              shape.k,
              shape.k_blocks(),
              tiles,
              is_gated ? kHalfRows : 2 * kHalfRows,
              is_gated ? shape.n / 2 : kHalfRows,
              Divisor(tiles),
              Divisor(shape.block_n),
              Divisor(shape.block_k),
              Divisor(slots_in_row),
              shape.scales_columns()};
  encode_tensor_map(phase.weights, params.w,
                    {CU_TENSOR_MAP_DATA_TYPE_UINT8, shape.k, shape.n, shape.batches, kBlockK, kHalfRows,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B});
  return phase;
}

}  // namespace

void launch_experts(const Params& params, cudaStream_t stream) {
  const Slots& slots = params.layer.slots;
  const int rows = group_slots(slots.tokens);
  const GemmShape& down = params.down.shape;
  const Arguments args{
      {phase_of(params.up, params.layer.activation.is_gated(), slots.top_k), phase_of(params.down, false, 1)},
      params.agenda,
      params.guessed_experts() * params.up_tiles(),
      stage_bytes(rows),
      least(down.block_k, kBlockK) / kStrip,
      params.down.out,
      params.unscaled,
      params.layer,
      params.router != nullptr && routes_itself(params.router->route) ? params.router->route : RouteParams{}};
  const int most_items = most_groups(slots) * (args.phases[kUp].tiles + args.phases[kDown].tiles);
  launch_prepare(params, stream);
  const auto kernel = has_plain_blocks(params.up.shape, down) ? fused_experts<StagedScales>
                      : params.up.shape.scales_columns() && down.scales_columns() ? fused_experts<FinalScales>
                      : parts_of(down) == 1 ? fused_experts<RowScales<1>>
                      : parts_of(down) == 2 ? fused_experts<RowScales<2>>
                                            : fused_experts<RowScales<kMaxParts>>;
  launch(kernel, {dim3(least(most_items, params.sms)), kThreads, shared_bytes_for(rows)}, stream, args);
}

}  // namespace fp8blk::sm90::fused_moe
