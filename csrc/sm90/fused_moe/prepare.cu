// What comes before the fused experts, in one launch: its first CTA sorts the slots into slot groups, and the
// others quantize the tokens.
#include "common/launch.cuh"
#include "moe/expert_ids.cuh"
#include "quantize/encode_short.cuh"
#include "sm90/fused_moe/prepare.h"

namespace fp8blk::sm90::fused_moe {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBatch = 4;  // ids that a thread loads before it uses one

struct Arguments {
  Slots slots;
  Agenda* agenda;
  int group_shift;
  View x, codes, scales;
  int strips;  // in a row
};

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
      slot_group.has_siblings = own > 1, slot_group.requested = slot_group.activated = 0;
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

template <Element kElement>
__device__ __forceinline__ void quantize_tokens(const Arguments& args, int cta) {
  const unsigned index = cta * blockDim.x + threadIdx.x, token = index / args.strips,
                 strip = index % args.strips;
  const bool live = token < unsigned(args.slots.tokens);
  const char* from = args.x.row(0, live ? token : 0) + strip * kStrip * bytes_of(kElement);
  wait_for_previous_kernel();
  RawStrip<kElement> raw;
  raw.load_aligned(from);
  const QuantizedStrip quantized = quantize_short_strip(raw, ScaleFormat::kFloat32);
  if (!live) return;
  constexpr int kGroupStrips = kBlockK / kStrip;
  reinterpret_cast<uint4*>(args.codes.row(0, token))[strip] = quantized.codes;
  if (strip % kGroupStrips == 0)
    reinterpret_cast<float*>(args.scales.row(0, token))[strip / kGroupStrips] = quantized.scale;
}

__global__ void __launch_bounds__(kMaxThreads, 1) prepare_experts(const __grid_constant__ Arguments args) {
  let_next_kernel_start();
  const int cta = int(blockIdx.x) - 1;
  if (cta < 0) {
    args.slots.tokens* args.slots.top_k <= blockDim.x ? list_groups<1>(args) : list_groups<kMaxBatch>(args);
  } else if (args.x.element == Element::kBFloat16) {
    quantize_tokens<Element::kBFloat16>(args, cta);
  } else {
    quantize_tokens<Element::kFloat16>(args, cta);
  }
}

}  // namespace

void launch_prepare(const Params& params, cudaStream_t stream) {
  const Slots& slots = params.slots;
  // A small CTA starts beside the kernel before it.
  const int threads = slots.tokens * slots.top_k <= 256 * kMaxBatch ? 256 : kMaxThreads;
  const Arguments args{slots,
                       params.agenda,
                       std::countr_zero(unsigned(group_slots(slots.tokens))),
                       params.x,
                       params.up.a,
                       params.up.a_scales,
                       params.up.shape.k / kStrip};
  const int ctas = 1 + ceil_div(slots.tokens * args.strips, threads);
  launch(prepare_experts, {dim3(ctas), threads, slots.experts * int{sizeof(int)}}, stream, args);
}

}  // namespace fp8blk::sm90::fused_moe
