// The launch before the fused experts: its first CTAs sort the slots into slot groups, and the others
// quantize the tokens. With a router, its tiles take the first ones' place, some CTAs may prefetch weights,
// and a cluster may then route and sort.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>
#include <cute/arch/cluster_sm90.hpp>

#include "common/launch.cuh"
#include "moe/expert_ids.cuh"
#include "moe/route.cuh"
#include "moe/router.cuh"
#include "quantize/encode_short.cuh"
#include "quantize/whole_rows.cuh"
#include "sm90/fused_moe/prepare.h"

namespace fp8blk::sm90::fused_moe {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kSorters = 16;  // of more slots than one CTA's registers hold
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
  int group_shift, sorters;
  Tokens tokens;
};

__device__ __forceinline__ void clear_counts(SlotGroup& slot_group) {
  slot_group.requested = slot_group.unscaled = slot_group.activated = 0;
}

// Writes an expert's slot groups, from `first` on, but for their slots.
__device__ __forceinline__ void open_groups(const Arguments& args, int first, int expert, int rows) {
  const int group_slots = 1 << args.group_shift;
#pragma unroll 1
  for (int left = rows; left > 0; left -= group_slots) {
    SlotGroup& slot_group = args.agenda->slot_group(first++);
    slot_group.expert = expert, slot_group.rows = min(left, group_slots);
    slot_group.has_siblings = rows > group_slots, clear_counts(slot_group);
  }
}

// `place` counts from the first slot of the first slot group, as if all were full.
__device__ __forceinline__ void put_slot(const Arguments& args, int place, int slot) {
  args.agenda->slot_group(place >> args.group_shift).slots[place & ((1 << args.group_shift) - 1)] = slot;
}

// Calls `f(slot, expert, i)` for kBatch of this thread's slots, from the CTA's slot `first` on.
template <int kBatch, class F>
__device__ __forceinline__ void for_batch_of_slots(const Slots& slots, int first, F f) {
  const int count = slots.tokens * slots.top_k;
  const auto slot = [&](int i) { return int(first + i * blockDim.x + threadIdx.x); };
  const char* addresses[kBatch];
  int experts[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) addresses[i] = id_address(slots, min(slot(i), count - 1));
  wait_for_previous_kernel();
  load_experts(slots, addresses, experts);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (slot(i) < count) f(slot(i), experts[i], i);
  }
}

// Each expert's slots, and later its first place.
extern __shared__ int counters[];

__device__ __forceinline__ void clear_counters(const Slots& slots) {
  for (int expert = threadIdx.x; expert < slots.experts; expert += blockDim.x) counters[expert] = 0;
  __syncthreads();
}

// For one batch of slots. The order of the slot groups and of their slots varies from call to call, which
// changes no result.
template <int kBatch>
__device__ __forceinline__ void list_groups(const Arguments& args) {
  __shared__ int slot_groups;
  if (threadIdx.x == 0) slot_groups = 0;
  clear_counters(args.slots);
  int experts[kBatch], ranks[kBatch];
#pragma unroll
  for (int& rank : ranks) rank = -1;
  for_batch_of_slots<kBatch>(args.slots, 0, [&](int slot, int expert, int i) {
    experts[i] = expert;
    if (expert >= 0) ranks[i] = atomicAdd(&counters[expert], 1);
    args.slots.rows[slot] = expert >= 0 ? slot : -1;
  });
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (ranks[i] != 0) continue;
    const int rows = counters[experts[i]],
              first = atomicAdd(&slot_groups, ((rows - 1) >> args.group_shift) + 1);
    counters[experts[i]] = first << args.group_shift;
    open_groups(args, first, experts[i], rows);
  }
  __syncthreads();
  if (threadIdx.x == 0) *args.agenda = {slot_groups, 0};
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (ranks[i] >= 0) put_slot(args, counters[experts[i]] + ranks[i], i * blockDim.x + threadIdx.x);
  }
}

// For more slots, whose scattered stores would take one SM long. Each CTA counts them all, and lists those of
// every kSorters-th expert.
__device__ __forceinline__ void list_share_of_groups(const Arguments& args) {
  using Scan = cub::BlockScan<int, kMaxThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  const Slots& slots = args.slots;
  const auto is_own = [](unsigned index) { return index % kSorters == blockIdx.x; };
  const auto for_each_slot = [&](auto f) {
#pragma unroll 1
    for (int first = 0; first < slots.tokens * slots.top_k; first += 2 * kMaxBatch * kMaxThreads)
      for_batch_of_slots<2 * kMaxBatch>(slots, first, f);
  };
  clear_counters(slots);
  for_each_slot([&](int slot, int expert, int) {
    if (expert >= 0) atomicAdd(&counters[expert], 1);
    if (is_own(slot / 32)) slots.rows[slot] = expert >= 0 ? slot : -1;
  });
  __syncthreads();
  int slot_groups = 0;
  for (int expert = threadIdx.x; expert - int(threadIdx.x) < slots.experts; expert += kMaxThreads) {
    const int rows = expert < slots.experts ? counters[expert] : 0;
    int before, total;
    Scan(scan_storage).ExclusiveSum(((rows - 1) >> args.group_shift) + 1, before, total);
    if (rows > 0 && is_own(expert)) {
      counters[expert] = (slot_groups + before) << args.group_shift;
      open_groups(args, slot_groups + before, expert, rows);
    }
    slot_groups += total;
    __syncthreads();
  }
  if (threadIdx.x == 0 && blockIdx.x == 0) *args.agenda = {slot_groups, 0};
  for_each_slot([&](int slot, int expert, int) {
    if (expert >= 0 && is_own(expert)) put_slot(args, atomicAdd(&counters[expert], 1), slot);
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
  const int cta = int(blockIdx.x) - args.sorters;
  if (cta < 0 && args.sorters > 1) {
    list_share_of_groups(args);
  } else if (cta < 0) {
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
  bool is_guessing;
  int prefetching_ctas;
  const char* weights;
};

// DRAM would otherwise idle until the tokens are routed. Moving the weights before the wait is no race.
__device__ __forceinline__ void prefetch_first_experts(const RouterArguments& args) {
  constexpr int kPieceBytes = 8192;
  if (threadIdx.x > 0) return;
#pragma unroll 1
  for (int i = 0; i < kPrefetchBytesOfCta / kPieceBytes; ++i) {
    const char* piece = args.weights + (i * args.prefetching_ctas + blockIdx.x) * kPieceBytes;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece), "n"(kPieceBytes) : "memory");
  }
}

// A guessing CTA of the fused experts claims an item, and loads weights, before its wait. So no later kernel
// may then start until all earlier ones have ended and the agenda is clear.
template <Element kElement>
__global__ void __launch_bounds__(kRouterThreads, 2)
    prepare_routed_experts(const __grid_constant__ RouterArguments args) {
  const int tile = int(blockIdx.x) - args.prefetching_ctas, cta = tile - args.router_tiles;
  if (cta == 0 && args.is_guessing) {
    wait_for_previous_kernel();
    if (threadIdx.x == 0) args.agenda->next_item = 0, __threadfence();
    __syncthreads();
  }
  let_next_kernel_start();
  if (tile < 0) return prefetch_first_experts(args);
  if (cta < 0) return SmallRouterTile::compute<kElement>(args.router, tile);
  quantize_tokens<kElement, /*kPlainBlocks=*/true>(args.tokens, cta);
  if (cta > 0 || args.is_guessing) return;
  for (int i = threadIdx.x; i < args.most_groups; i += kRouterThreads)
    clear_counts(args.agenda->slot_group(i));
  if (threadIdx.x == 0) args.agenda->next_item = 0;
}

// One cluster. Each CTA's first warp lays the slot groups out, in the order of their ids, and each of its
// others routes a token.
template <int kPerLane>
__global__ void __launch_bounds__(32 * (1 + kMaxTokensOfRoutingCta), 1)
    route_and_list_groups(const __grid_constant__ RouteParams route, const __grid_constant__ Arguments args,
                          int guessed_experts) {
  __shared__ __align__(16) int totals[32 * kPerLane];  // each id's slots, counted in the first CTA
  __shared__ int2 rows_and_first_group[32 * kPerLane];
  const auto cluster = cooperative_groups::this_cluster();
  const Slots& slots = args.slots;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int token = (warp - 1) * gridDim.x + blockIdx.x, slot = token * route.top_k + lane;
  const bool has_token = warp > 0 && token < route.tokens;
  int* const first_totals = cluster.map_shared_rank(totals, 0);
  let_next_kernel_start();
  for (int id = threadIdx.x; id < 32 * kPerLane; id += blockDim.x) totals[id] = 0;
  cluster.sync();
  wait_for_previous_kernel();

  const int id = has_token ? choose_experts<kPerLane>(route, token) : -1;
  const int expert = slots.expert_map.data != nullptr ? mapped_expert(slots, id) : id;
  const int rank = expert >= 0 ? atomicAdd(first_totals + id, 1) : -1;
  cluster.barrier_arrive();
  if (has_token) {
    store_choices(route, token, id);
    if (lane < route.top_k) slots.rows[slot] = expert >= 0 ? slot : -1;
  }
  cluster.barrier_wait();

  if (warp == 0) {
    int rows[kPerLane], groups[kPerLane], end = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int own_id = lane * kPerLane + i;
      rows[i] = first_totals[own_id];
      end += groups[i] = max(((rows[i] - 1) >> args.group_shift) + 1, own_id < guessed_experts);
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, end, distance);
      if (lane >= distance) end += earlier;
    }
    if (lane == 31 && blockIdx.x == 0) args.agenda->slot_groups = end;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i)
      rows_and_first_group[lane * kPerLane + i] = {rows[i], end -= groups[i]};
  }
  __syncthreads();
  cute::cluster_arrive_relaxed();
  if (expert >= 0) {
    const int2 listed = rows_and_first_group[id];
    if (rank == 0) open_groups(args, listed.y, expert, listed.x);
    put_slot(args, (listed.y << args.group_shift) + rank, slot);
  }
  for (int i = threadIdx.x; blockIdx.x == 0 && i < guessed_experts; i += blockDim.x) {
    const int2 listed = rows_and_first_group[i];
    if (listed.x == 0) args.agenda->slot_group(listed.y).rows = 0;
  }
  __syncwarp();
  cute::cluster_wait();  // the first CTA must stay until its totals have been read
}

}  // namespace

void launch_prepare(const Params& params, cudaStream_t stream) {
  const Slots& slots = params.layer.slots;
  if (params.router != nullptr) {
    const RouterParams& router = params.router->product;
    const RouterArguments args{router,
                               int(SmallRouterTile::count(router)),
                               most_groups(slots),
                               params.agenda,
                               tokens_of(params, kRouterThreads),
                               params.guessed_experts() > 0,
                               params.prefetching_ctas(),
                               params.up.w.data};
    launch(
        router.x.element == Element::kBFloat16 ? prepare_routed_experts<Element::kBFloat16>
                                               : prepare_routed_experts<Element::kFloat16>,
        {dim3(args.prefetching_ctas + args.router_tiles + args.tokens.ctas(kRouterThreads)), kRouterThreads},
        stream, args);
    const RouteParams& route = params.router->route;
    if (routes_itself(route)) return;
    const int ctas = params.largest_cluster;
    return with_experts_per_lane<kMaxSelfRoutedExperts / 32>(route.experts, [&](auto per_lane) {
      launch(route_and_list_groups<decltype(per_lane)::value>,
             {dim3(ctas), 32 * (1 + ceil_div(route.tokens, ctas)), 0, ctas}, stream, route,
             Arguments{slots, params.agenda, std::countr_zero(unsigned(group_slots(slots.tokens)))},
             params.guessed_experts());
    });
  }
  // A small CTA starts beside the kernel before it.
  const int threads = slots.tokens * slots.top_k <= 256 * kMaxBatch ? 256 : kMaxThreads;
  const Arguments args{slots, params.agenda, std::countr_zero(unsigned(group_slots(slots.tokens))),
                       slots.tokens * slots.top_k > kMaxBatch * kMaxThreads ? kSorters : 1,
                       tokens_of(params, threads)};
  launch(params.up.shape.block_k == kBlockK ? prepare_experts<true> : prepare_experts<false>,
         {dim3(args.sorters + args.tokens.ctas(threads)), threads, slots.experts * int{sizeof(int)}}, stream,
         args);
}

}  // namespace fp8blk::sm90::fused_moe
