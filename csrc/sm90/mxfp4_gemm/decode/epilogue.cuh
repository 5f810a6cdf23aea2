// Adds the sums of a tile's parts and splits in a fixed order, and stores them. Each part lays its sums where
// its stages were, in a row for each token. Sixteen lanes then take a slab's row, four weights each. Of the
// warps with the same number in a cluster, one *owns* their rows, and gets the others' totals in an inbox.
#pragma once

#include "sm90/mxfp4_gemm/decode/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::decode {

// What turns the sums of a thread's two weights into their shares of the results.
struct Finish {
  float scales[2], biases[2] = {};

  // Of the thread's token i, which is 8 (i / 2) + i % 2 on from its first.
  template <int kCount>
  __device__ __forceinline__ float2 pair(const float (&sums)[kCount], int i) const {
    const int at = i / 2 * 4 + i % 2;
    return {__fmaf_rn(sums[at], scales[0], biases[0]), __fmaf_rn(sums[at + 2], scales[1], biases[1])};
  }
};

// The tile's first piece adds the bias.
template <class T>
__device__ __forceinline__ void load_biases(const Arguments& args, const MathWarp<T>& warp,
                                            float (&biases)[2]) {
  if (__builtin_expect(args.bias.data == nullptr, 1) || warp.part.first_block > 0) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int column = min(warp.part.column + warp.band * kWarpRows + own_weight(i), args.n - 1);
    biases[i] = load_float</*kPastL1=*/true>(args.bias.at(0, 0, column), args.bias.element);
  }
}

// Predicated: ptxas would branch round each store, and work its address out inside.
__device__ __forceinline__ void store_if(bool condition, char* to, uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(to), "r"(word),
               "r"(int{condition}));
}
__device__ __forceinline__ void store_if(bool condition, char* to, uint2 words) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(to),
               "r"(words.x), "r"(words.y), "r"(int{condition}));
}

// For a tile whose K is whole.
template <class T>
__device__ __forceinline__ void store_from_registers(const Arguments& args, const MathWarp<T>& warp,
                                                     const Sums<T::kTokens>& sums, const Finish& finish) {
  const int column = warp.part.column + warp.band * kWarpRows + lane_index() / 4 * 2,
            token = lane_index() % 4 * 2;
  const int tokens = column < args.n ? warp.part.rows - token : 0;
  char* to = args.out.data + (warp.part.row + token) * args.out.row_stride + uint32_t(2 * column);
  const uint32_t order = own_weight(0) % 2 ? 0x1032 : 0x3210;
#pragma unroll
  for (int i = 0; i < T::kTokens / 4; to += (i++ % 2 ? 7 : 1) * args.out.row_stride) {
    const float2 pair = finish.pair(sums, i);
    const uint32_t word = pack_pair(pair.x, pair.y, args.out.element);
    store_if(i / 2 * 8 + i % 2 < tokens, to, permute(word, word, order));
  }
}

// A warp's work at the end of any other tile. It takes pairs of rows, 8 for each part apart.
template <class T>
class Reduction {
  static constexpr int kRowBytes = kSlabRows * sizeof(float);

 public:
  // Nothing here needs the sums, so it can be done while the first loads are on their way.
  __device__ __forceinline__ Reduction(const Arguments& args, const MathWarp<T>& warp)
      : args_(args), part_(warp.part.index) {
    const Part<T>& part = warp.part;
    const unsigned lane = lane_index(), slab = warp.band / 4, quarter = warp.band % 4;
    const auto place_of = [&](unsigned token, unsigned weight) {
      // The swizzle spreads a quad's tokens over the banks.
      return (slab * T::kTokens + token) * kRowBytes + (weight ^ (token & 6) * 4) * sizeof(float);
    };
    const int first = 8 * part.index + 2 * quarter, token = first + lane / 16, weight = lane % 16 * 4;
    const int column = part.column + slab * kSlabRows + weight;
    own_ =
        cute::cast_smem_ptr_to_uint(part.stages) + place_of(lane % 4 * 2, quarter * kWarpRows + lane / 4 * 2);
    from_ = cute::cast_smem_ptr_to_uint(shared_bytes + kControlBytes) + place_of(token, weight);
    to_ = args.out.data + (part.row + token) * args.out.row_stride +
          uint32_t(column) * uint32_t(args.out.column_stride);
    columns_ = args.n - column;
    rows_ = columns_ > 0 ? part.rows - token : 0;
    turns_ = args.by_parts.divide((part.rows + 7 - first) / 8 + args.parts - 1);
    if (args.splits == 1) return;
    const int place = args.by_splits.divide(warp.index);
    owner_ = warp.index - place * args.splits;
    inbox_ = cute::cast_smem_ptr_to_uint(shared_bytes + args.layout.inbox) +
             place * args.inbox_rows * kInboxRowBytes + lane * sizeof(float4);
  }

  __device__ __forceinline__ void run(const Sums<T::kTokens>& sums, const Finish& finish) const {
    const int others = args_.splits - 1;
    const Barrier& full = control_block().inbox_full;
    if (others > 0) {
      cute::cluster_wait();
      if (owner_ == blockIdx.x && cute::elect_one_sync())
        full.arrive_and_expect_tx(turns_ * others * kInboxRowBytes);
      __syncwarp();
    }
    meet(kFirstPartBarrier + part_, 128 * args_.slabs);
#pragma unroll
    for (int i = 0; i < T::kTokens / 4; ++i)
      shared_at<float2>(own_ + (i / 2 * 8 + i % 2) * kRowBytes) = finish.pair(sums, i);
    meet(kMathBarrier, 128 * args_.slabs * args_.parts);
    if (turns_ == 0) return;
    if (others == 0) return store([](float4&, int) {});
    if (owner_ != blockIdx.x) {
      const uint32_t to =
          cute::set_block_rank(inbox_ + (blockIdx.x - (blockIdx.x > owner_)) * kInboxRowBytes, owner_);
      const uint32_t barrier = address_in(owner_, &full);
      return for_each_total([&](float4 total, int turn) {
        send(std::bit_cast<uint4>(total), to + turn * others * kInboxRowBytes, barrier);
      });
    }
    wait(full, 0);
    store([&](float4& total, int turn) {
      const uint32_t from = inbox_ + turn * others * kInboxRowBytes;
      add(total, shared_at<float4>(from));
#pragma unroll 1
      for (int other = 1; other < others; ++other)
        add(total, shared_at<float4>(from + other * kInboxRowBytes));
    });
  }

 private:
  static __device__ __forceinline__ void add(float4& total, float4 more) {
    total.x += more.x, total.y += more.y, total.z += more.z, total.w += more.w;
  }

  // Of the CTA's parts.
  template <int kAtOnce = T::kTokens / 32, class F>
  __device__ __forceinline__ void for_each_total(F f) const {
    constexpr int kParts = T::kVariant.warpgroups;  // at most
    const auto total_of = [&](int turn) {
      const uint32_t from = from_ + turn * 8 * args_.parts * kRowBytes;
      float4 own[kParts] = {};
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part == 0 || part < args_.parts)
          own[part] = shared_at<float4>(from + part * args_.layout.part_bytes);
      }
#pragma unroll
      for (int part = 1; part < kParts; ++part) add(own[0], own[part]);
      return own[0];
    };
    int turn = 0;
    if constexpr (kAtOnce > 1) {
#pragma unroll 1
      for (; turn + kAtOnce <= turns_; turn += kAtOnce) {
        float4 totals[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) totals[i] = total_of(turn + i);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) f(totals[i], turn + i);
      }
    }
#pragma unroll 1
    for (; turn < turns_; ++turn) f(total_of(turn), turn);
  }

  template <class F>
  __device__ __forceinline__ void store(F add_others) const {
    const View& out = args_.out;
    const int step = 8 * args_.parts;
    const int64_t stride = step * out.row_stride;
    // Every other quad had its two weights the other way round.
    if (__builtin_expect(args_.stores_words, 1)) {
      return for_each_total([&](float4 total, int turn) {
        add_others(total, turn);
        const uint2 words{pack_pair(total.x, total.y, out.element), pack_pair(total.w, total.z, out.element)};
        store_if(turn * step < rows_, to_ + turn * stride, words);
      });
    }
    for_each_total<1>([&](float4 total, int turn) {
      add_others(total, turn);
      const float values[] = {total.x, total.y, total.w, total.z};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (turn * step < rows_ && i < columns_)
          store_float(to_ + turn * stride + i * out.column_stride, out.element, values[i]);
      }
    });
  }

  const Arguments& args_;
  int part_, turns_;
  uint32_t own_, from_, inbox_ = 0, owner_ = 0;
  char* to_;
  int rows_, columns_;  // that remain from the thread's first
};

}  // namespace fp8blk::sm90::mxfp4::decode
