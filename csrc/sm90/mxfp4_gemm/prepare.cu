// The launch before the general or the decode kernel. It quantizes or copies the tokens into their order,
// marks the exchange as empty, and for experts sorts the slots into slot groups.
#include "common/launch.cuh"
#include "moe/expert_ids.cuh"
#include "quantize/encode_short.cuh"
#include "sm90/mxfp4_gemm/arguments.h"
#include "sm90/mxfp4_gemm/prefetch.cuh"
#include "sm90/mxfp4_gemm/token_order.cuh"
#include "sm90/mxfp4_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp4 {
namespace {

constexpr int kThreads = 256;
constexpr int kClearedInThread = 16;  // sums

struct Source {
  View values;
  View scales;  // of codes; or the one scale that floats are to be divided by; or none
  View live_rows;
  int batches, rows, k, group;
  ScaleFormat format;
  Divisor by_blocks{uint32_t(ceil_div(k, kBlockK))};
};

// The threads of all CTAs that take part.
struct Crew {
  int64_t thread, threads;
};

__device__ __forceinline__ void clear(const Exchange& exchange, Crew crew) {
#pragma unroll 1
  for (int64_t i = crew.thread; i < exchange.count / 4; i += crew.threads)
    reinterpret_cast<uint4*>(exchange.sums)[i] = {kMissingSum, kMissingSum, kMissingSum, kMissingSum};
}

// A reordered strip, with zeros past the end of the row.
template <class Bits, int kWords>
__device__ __forceinline__ void load_strip(uint32_t (&words)[kWords], const Source& source, const char* row,
                                           int block, int strip) {
  const int count = source.k - block * kBlockK;
  const bool fine_groups = sizeof(Bits) == 1 && source.group == kGroup;
  const int64_t stride = source.values.column_stride;
  const char* from = row + block * kBlockK * stride;
  if (count >= kBlockK && source.values.has_aligned_rows(sizeof(Bits)))
    return load_reordered(words, from, strip, fine_groups);
#pragma unroll
  for (int i = 0; i < kStrip; ++i) {
    const int column = source_of(strip, i, fine_groups), byte = i * sizeof(Bits);
    const uint32_t bits = column < count ? *reinterpret_cast<const Bits*>(from + column * stride) : 0;
    words[byte / 4] = (byte % 4 > 0 ? words[byte / 4] : 0) | bits << byte % 4 * 8;
  }
}

// The whole warp calls.
template <Element kElement>
__device__ __forceinline__ QuantizedStrip make_strip(const Source& source, int batch, int row, int block,
                                                     int strip) {
  const char* values = source.values.row(batch, row);
  const View& scales = source.scales;
  if constexpr (kElement == Element::kE4M3) {
    uint32_t codes[4];
    load_strip<uint8_t>(codes, source, values, block, strip);
    const int group = source.group == kGroup ? min(4 * block + strip / 2, (source.k - 1) / kGroup) : block;
    return {{codes[0], codes[1], codes[2], codes[3]},
            load_float(scales.row(batch, row) + scales.scale_offset(group), scales.element)};
  } else {
    RawStrip<kElement> raw;
    load_strip<typename RawStrip<kElement>::Bits>(raw.words, source, values, block, strip);
    Strip floats;
    raw.to_floats(floats);
    if (scales.data != nullptr) {
      const float scale = load_float(scales.data, scales.element);
      return {is_ordinary(scale) ? encode_saturating(floats, scale) : encode_by_dividing(floats, scale),
              scale};
    }
    if constexpr (kElement == Element::kFloat32) {
      return quantize_strip</*kTinyScales=*/false>(floats, kBlockStrips, kDefaultEps, source.format);
    } else {
      return quantize_short_strip(raw, source.format);
    }
  }
}

// `for_each_target(row, store)` calls `store` with each row of `tokens` that is to get the source's row.
template <Element kElement, class F>
__device__ __forceinline__ void make_tokens(const Source& source, const Tokens& tokens, int batch, int rows,
                                            Crew crew, F for_each_target) {
  const unsigned blocks = ceil_div(source.k, kBlockK);
  const unsigned count = blocks * rows;  // under 2^31, or no GPU could hold the codes
  const int lane = threadIdx.x % 32, strip = lane % kBlockStrips;
#pragma unroll 1
  for (unsigned first = (crew.thread - lane) / kBlockStrips; first < count;
       first += crew.threads / kBlockStrips) {
    const unsigned index = first + lane / kBlockStrips, live_index = least(index, count - 1);
    const int row = source.by_blocks.divide(live_index), block = live_index - blocks * row;
    const QuantizedStrip made = make_strip<kElement>(source, batch, row, block, strip);
    if (index >= count) continue;
    const bool fine_groups = kElement == Element::kE4M3 && source.group == kGroup;
    for_each_target(row, [&](int target) {
      reinterpret_cast<uint4*>(tokens.codes.row(batch, target))[block * kBlockStrips + strip] = made.codes;
      if (fine_groups ? strip % 2 == 0 : strip == 0)
        *reinterpret_cast<float*>(tokens.scales.at(
            batch, tokens.reorders_scales ? scale_place(target) : target,
            fine_groups ? 4 * block + strip / 2 : block)) = made.scale * power_of_two(-tokens.shift);
    });
  }
}

// A warp takes a row.
__device__ __forceinline__ void find_largest_scales(const Source& source, const View& to, int batch, int rows,
                                                    Crew crew) {
  const View& scales = source.scales;
#pragma unroll 1
  for (int64_t row = crew.thread / 32; row < rows; row += crew.threads / 32) {
    float largest = 0;
    for (int group = threadIdx.x % 32; group < ceil_div(source.k, kBlockK); group += 32)
      largest = fmaxf(largest,
                      fabsf(load_float(scales.row(batch, row) + scales.scale_offset(group), scales.element)));
    *reinterpret_cast<float*>(to.row(batch, row)) = max_over_lanes(largest, 32);
  }
}

template <Element kElement>
__global__ void __launch_bounds__(kThreads, 4)
    prepare_tokens(const __grid_constant__ Source source, const __grid_constant__ Tokens tokens,
                   const Exchange exchange, const __grid_constant__ Prefetch prefetch) {
  if (blockIdx.x >= prefetch.first_cta()) return prefetch.run();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Crew crew{int64_t{blockIdx.x} * kThreads + threadIdx.x, int64_t{prefetch.first_cta()} * kThreads};
  if (blockIdx.y == 0) clear(exchange, crew);
#pragma unroll 1
  for (int batch = blockIdx.y; batch < source.batches; batch += gridDim.y) {
    const View& live = source.live_rows;
    const int rows = live.data ? clamped(*reinterpret_cast<const int*>(live.at(0, 0, batch)), 0, source.rows)
                               : source.rows;
    make_tokens<kElement>(source, tokens, batch, rows, crew, [](int row, auto store) { store(row); });
    if (tokens.largest_scales.data != nullptr)
      find_largest_scales(source, tokens.largest_scales, batch, rows, crew);
  }
}

struct ExpertsArguments {
  Source source;
  Tokens tokens;
  Exchange exchange;
  Slots slots;
  Agenda agenda;
  const int* runs;
  int group_rows;
  bool sorts_tokens;
};

// Cuts an expert's rows into slot groups of about one size, which take the least time.
__device__ __forceinline__ void add_slot_groups(const ExpertsArguments& args, int& slot_groups, int expert,
                                                int first_row, int rows) {
  const int own = rows <= args.group_rows ? 1 : ceil_div(rows, args.group_rows);
  const int size = own == 1 ? rows : min(round_up(ceil_div(rows, own), 16), args.group_rows);
  const int first = atomicAdd(&slot_groups, own);
#pragma unroll 1
  for (int i = 0; i < own; ++i) {
    args.agenda.slot_groups[first + i] = {expert, first_row + i * size, min(rows - i * size, size), own > 1};
    args.agenda.activated[first + i] = 0;
  }
}

// A counting sort of kBatch slots for each thread. The order of the slot groups and of their slots varies
// from call to call, which changes no result.
template <int kBatch>
__device__ __forceinline__ void sort_into_slot_groups(const ExpertsArguments& args, int& slot_groups) {
  extern __shared__ int counters[];  // each expert's slots, and later its first row
  __shared__ int used_rows;
  const Slots& slots = args.slots;
  const int count = slots.tokens * slots.top_k;
  for (int expert = threadIdx.x; expert < slots.experts; expert += kThreads) counters[expert] = 0;
  if (threadIdx.x == 0) used_rows = 0;
  const char* addresses[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i)
    addresses[i] = id_address(slots, min(int(threadIdx.x) + i * kThreads, count - 1));
  __syncthreads();
  wait_for_previous_kernel();

  int experts[kBatch], ranks[kBatch];
  load_experts(slots, addresses, experts);
#pragma unroll
  for (int i = 0; i < kBatch; ++i)
    ranks[i] =
        int(threadIdx.x) + i * kThreads < count && experts[i] >= 0 ? atomicAdd(&counters[experts[i]], 1) : -1;
  __syncthreads();
#pragma unroll 1
  for (int expert = threadIdx.x; expert < slots.experts; expert += kThreads) {
    const int rows = counters[expert];
    if (rows > 0)
      add_slot_groups(args, slot_groups, expert, counters[expert] = atomicAdd(&used_rows, rows), rows);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int slot = threadIdx.x + i * kThreads, row = ranks[i] < 0 ? -1 : counters[experts[i]] + ranks[i];
    if (slot < count) slots.rows[slot] = row;
    if (row >= 0) args.agenda.slots[row] = slot;
  }
}

__device__ __forceinline__ void list_slot_groups(const ExpertsArguments& args) {
  __shared__ int slot_groups;
  if (threadIdx.x == 0) slot_groups = 0;
  if (args.runs != nullptr) {
    __syncthreads();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = threadIdx.x; i < args.runs[0]; i += kThreads) {
      const int* run = args.runs + 1 + 3 * i;
      add_slot_groups(args, slot_groups, run[2], run[0], run[1] - run[0]);
    }
    __syncthreads();
  } else if (args.slots.tokens * args.slots.top_k <= kThreads) {
    sort_into_slot_groups<1>(args, slot_groups);
  } else {
    sort_into_slot_groups<kMostUnsortedSlots / kThreads>(args, slot_groups);
  }
  if (threadIdx.x == 0) args.agenda.counts[0] = slot_groups, args.agenda.counts[1] = 0;
}

// Its CTAs have few enough registers to run beside those of the kernel behind.
template <Element kElement>
__global__ void __launch_bounds__(kThreads, 5)
    prepare_experts(const __grid_constant__ ExpertsArguments args) {
  let_next_kernel_start();
  if (blockIdx.x == 0) return list_slot_groups(args);
  const Slots& slots = args.slots;
  const Crew crew{int64_t{blockIdx.x - 1} * kThreads + threadIdx.x, int64_t{gridDim.x - 1} * kThreads};
  wait_for_previous_kernel();
  clear(args.exchange, crew);
  make_tokens<kElement>(args.source, args.tokens, 0, slots.tokens, crew, [&](int token, auto store) {
    if (!args.sorts_tokens) return store(token);
#pragma unroll 2
    for (int choice = 0; choice < slots.top_k; ++choice) {
      if (const int row = slots.rows[token * slots.top_k + choice]; row >= 0) store(row);
    }
  });
  if (args.runs == nullptr) return;
#pragma unroll 1
  for (int64_t slot = crew.thread; slot < slots.tokens * slots.top_k; slot += crew.threads) {
    if (const int row = slots.rows[slot]; row >= 0) args.agenda.slots[row] = slot;
  }
}

unsigned ctas_for(const Source& source, const Exchange& exchange) {
  const int64_t strips = int64_t{source.rows} * ceil_div(source.k, kBlockK) * kBlockStrips;
  return blocks_for(greatest(strips, exchange.count / kClearedInThread), kThreads);
}

}  // namespace

void launch_prepare_tokens(const GemmParams& params, const Tokens& tokens, const Exchange& exchange,
                           const Pieces& pieces, cudaStream_t stream) {
  constexpr int kMostGridRows = 65535, kMaskedCtas = 2048;
  const GemmShape& shape = params.shape;
  const bool masked = shape.routing == Routing::kMasked;
  const Source source{params.a,
                      params.a_scales,
                      masked ? params.rows : View{},
                      shape.routing == Routing::kGrouped ? 1 : shape.batches,
                      shape.m,
                      shape.k,
                      shape.block_k,
                      params.scale_format};
  unsigned ctas = ctas_for(source, exchange);
  if (masked) ctas = least<unsigned>(ctas, ceil_div(kMaskedCtas, source.batches));  // most rows may be dead
  const Prefetch prefetch(params, pieces, ctas);
  const auto run = [&](auto element) {
    launch(prepare_tokens<decltype(element)::value>,
           {dim3(ctas + prefetch.ctas(kThreads), least(source.batches, kMostGridRows)), kThreads}, stream,
           source, tokens, exchange, prefetch);
  };
  if (params.a.element == Element::kE4M3) return run(ElementConstant<Element::kE4M3>{});
  with_float_type(params.a.element, run);
}

void launch_prepare_experts(const ExpertsParams& params, const ExpertsPlan& plan, cudaStream_t stream) {
  const Layer& layer = params.layer;
  const Slots& slots = layer.slots;
  const Source source{layer.x, {}, {}, 1, slots.tokens, params.up.shape.k, kBlockK, layer.scale_format};
  if (plan.sorts_first) launch_sort_slots(slots, params.runs, stream);
  launch(layer.x.element == Element::kBFloat16 ? prepare_experts<Element::kBFloat16>
                                               : prepare_experts<Element::kFloat16>,
         {dim3(1 + ctas_for(source, params.exchange)), kThreads,
          plan.sorts_first ? 0 : slots.experts * int{sizeof(int)}},
         stream,
         ExpertsArguments{source, params.tokens, params.exchange, slots, params.agenda, params.runs.list,
                          plan.up.tile_rows, plan.sorts_tokens});
}

}  // namespace fp8blk::sm90::mxfp4
