// What comes before the fused experts, in one launch: its first CTA sorts the slots into slot groups, and the
// others quantize the tokens. With a router, its tiles take the first one's place.
#include "common/launch.cuh"
#include "moe/expert_ids.cuh"
#include "moe/router.cuh"
#include "quantize/encode_short.cuh"
#include "quantize/whole_rows.cuh"
#include "sm90/fused_moe/prepare.h"

namespace fp8blk::sm90::fused_moe {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBatch = 4;  // ids that a thread loads before it uses one

// How tokens become the first product's `a`.
struct Tokens {
  View x, codes, scales;
  int count, columns;
  int strips;                   // in a row, up to the end of its last K block
  int group_lanes, part_lanes;  // strips that share a scale, and a promotion
  ScaleFormat format;
  bool whole_rows;
  RowTeams teams;

  int ctas(int threads) const {
    return ceil_div(whole_rows ? teams.threads_for(count) : count * strips, threads);
  }
};

Tokens tokens_of(const Params& params, int threads) {
  const GemmShape& shape = params.up.shape;
  const int strips = shape.k_blocks() * kBlockK / kStrip;
  return {params.layer.x,
          params.up.a,
          params.up.a_scales,
          params.layer.slots.tokens,
          shape.k,
          strips,
          shape.block_k / kStrip,
          kBlockK / parts_of(shape) / kStrip,
          params.layer.scale_format,
          has_whole_rows(shape),
          RowTeams(strips, threads)};
}

struct Arguments {
  Slots slots;
  Agenda* agenda;
  int group_shift;
  Tokens tokens;
};

__device__ __forceinline__ void clear_counts(SlotGroup& slot_group) {
  slot_group.requested = slot_group.unscaled = slot_group.activated = 0;
}

// The order of the slot groups and of their slots varies from call to call, which changes no result.
template <int kBatch>
__device__ __forceinline__ void list_groups(const Arguments& args) {
  extern __shared__ int counters[];  // each expert's slots, and later its first slot group
  __shared__ int slot_groups;
  const Slots& slots = args.slots;
  const int count = slots.tokens * slots.top_k, group_slots = 1 << args.group_shift, threads = blockDim.x;
  const auto for_each_batch = [&](auto f) {
#pragma unroll 1
    for (int top = 0; top < count; top += kBatch * threads) {
      f(top + threadIdx.x);
      if (kBatch == 1) break;
    }
  };
  for (int expert = threadIdx.x; expert < slots.experts; expert += threads) counters[expert] = 0;
  if (threadIdx.x == 0) slot_groups = 0;
  __syncthreads();

  // A slot's expert and its rank there, or -1. With more than one batch they wait in slots.rows.
  int places[kBatch];
  const bool spills = kBatch > 1 && count > kBatch * threads;
  for_each_batch([&](int first) {
    const char* addresses[kBatch];
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) addresses[i] = id_address(slots, min(first + i * threads, count - 1));
    wait_for_previous_kernel();
    load_experts(slots, addresses, experts);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * threads;
      places[i] =
          slot < count && experts[i] >= 0 ? experts[i] * kMaxSlots + atomicAdd(&counters[experts[i]], 1) : -1;
      if (spills && slot < count) slots.rows[slot] = places[i];
    }
  });
  const auto for_each_live_slot = [&](auto f) {
    for_each_batch([&](int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (spills) places[i] = first + i * threads < count ? slots.rows[first + i * threads] : -1;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int slot = first + i * threads;
        if (places[i] >= 0) {
          f(slot, places[i] / kMaxSlots, places[i] % kMaxSlots);
        } else if (slot < count) {
          slots.rows[slot] = -1;
        }
      }
    });
  };
  __syncthreads();

  for_each_live_slot([&](int, int expert, int rank) {
    if (rank > 0) return;
    const int rows = counters[expert], own = (rows + group_slots - 1) >> args.group_shift;
    const int first = counters[expert] = atomicAdd(&slot_groups, own);
#pragma unroll 1
    for (int j = 0; j < own; ++j) {
      SlotGroup& slot_group = args.agenda->slot_group(first + j);
      slot_group.expert = expert, slot_group.rows = min(rows - j * group_slots, group_slots);
      slot_group.has_siblings = own > 1, clear_counts(slot_group);
    }
  });
  __syncthreads();

  if (threadIdx.x == 0) *args.agenda = {slot_groups, 0};
  for_each_live_slot([&](int slot, int expert, int rank) {
    args.agenda->slot_group(counters[expert] + (rank >> args.group_shift)).slots[rank & (group_slots - 1)] =
        slot;
    slots.rows[slot] = slot;
  });
}

template <Element kElement, bool kPlainBlocks>
__device__ __forceinline__ void quantize_tokens(const Tokens& tokens, int cta) {
  const bool whole_rows = !kPlainBlocks && tokens.whole_rows;
  const unsigned index = cta * blockDim.x + threadIdx.x;
  const unsigned token = whole_rows ? index >> tokens.teams.shift : index / tokens.strips;
  const bool live = token < unsigned(tokens.count);
  const char* row = tokens.x.row(0, token);
  const auto load = [&](int column) {
    RawStrip<kElement> raw;
    raw.clear();
    if (live && column < tokens.columns) raw.load_aligned(row + column * bytes_of(kElement));
    return raw;
  };
  const auto store = [&](int column, const QuantizedStrip& quantized) {
    if (!live) return;
    const unsigned strip = column / kStrip, part_lanes = kPlainBlocks ? kBlockK / kStrip : tokens.part_lanes;
    reinterpret_cast<uint4*>(tokens.codes.row(0, token))[strip] = quantized.codes;
    if (strip % part_lanes == 0)
      reinterpret_cast<float*>(tokens.scales.row(0, token))[strip / part_lanes] = quantized.scale;
  };
  const int column = index % tokens.strips * kStrip;
  wait_for_previous_kernel();
  if constexpr (kPlainBlocks) {
    store(column, quantize_short_strip(load(column), tokens.format));
  } else if (whole_rows) {
    quantize_whole_row(
        tokens.teams, kDefaultEps, tokens.format,
        [&](int from, Strip& values) { load(from).to_floats(values); }, store);
  } else {
    Strip values;
    load(column).to_floats(values);
    store(column,
          quantize_strip</*kTinyScales=*/false>(values, tokens.group_lanes, kDefaultEps, tokens.format));
  }
}

template <bool kPlainBlocks>
__global__ void __launch_bounds__(kMaxThreads, 1) prepare_experts(const __grid_constant__ Arguments args) {
  let_next_kernel_start();
  const int cta = int(blockIdx.x) - 1;
  if (cta < 0) {
    args.slots.tokens* args.slots.top_k <= blockDim.x ? list_groups<1>(args) : list_groups<kMaxBatch>(args);
  } else if (args.tokens.x.element == Element::kBFloat16) {
    quantize_tokens<Element::kBFloat16, kPlainBlocks>(args.tokens, cta);
  } else {
    quantize_tokens<Element::kFloat16, kPlainBlocks>(args.tokens, cta);
  }
}

struct RouterArguments {
  RouterParams router;
  int router_tiles, most_groups;
  Agenda* agenda;
  Tokens tokens;
};

template <Element kElement>
__global__ void __launch_bounds__(kRouterThreads, 2)
    prepare_routed_experts(const __grid_constant__ RouterArguments args) {
  let_next_kernel_start();
  const int cta = int(blockIdx.x) - args.router_tiles;
  if (cta < 0) return SmallRouterTile::compute<kElement>(args.router, blockIdx.x);
  quantize_tokens<kElement, /*kPlainBlocks=*/true>(args.tokens, cta);
  if (cta > 0) return;
  for (int i = threadIdx.x; i < args.most_groups; i += kRouterThreads)
    clear_counts(args.agenda->slot_group(i));
  if (threadIdx.x == 0) args.agenda->next_item = 0;
}

}  // namespace

void launch_prepare(const Params& params, cudaStream_t stream) {
  const Slots& slots = params.layer.slots;
  if (params.router != nullptr) {
    const RouterParams& router = params.router->product;
    const RouterArguments args{router, int(SmallRouterTile::count(router)), most_groups(slots), params.agenda,
                               tokens_of(params, kRouterThreads)};
    return launch(router.x.element == Element::kBFloat16 ? prepare_routed_experts<Element::kBFloat16>
                                                         : prepare_routed_experts<Element::kFloat16>,
                  {dim3(args.router_tiles + args.tokens.ctas(kRouterThreads)), kRouterThreads}, stream, args);
  }
  // A small CTA starts beside the kernel before it.
  const int threads = slots.tokens * slots.top_k <= 256 * kMaxBatch ? 256 : kMaxThreads;
  const Arguments args{slots, params.agenda, std::countr_zero(unsigned(group_slots(slots.tokens))),
                       tokens_of(params, threads)};
  launch(params.up.shape.block_k == kBlockK ? prepare_experts<true> : prepare_experts<false>,
         {dim3(1 + args.tokens.ctas(threads)), threads, slots.experts * int{sizeof(int)}}, stream, args);
}

}  // namespace fp8blk::sm90::fused_moe
