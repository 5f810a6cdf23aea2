// Adds the sums of a tile's parts in order, and stores them. A *band* is the 16 weights of one warp. The CTAs
// of a cluster own the bands in turn, and get their sums from every part in an inbox.
#pragma once

#include "sm90/mxfp4_gemm/decode/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::decode {

// Stores the fragments of a band.
template <class T>
class BandWriter {
 public:
  __device__ __forceinline__ BandWriter(const Arguments& args, const Part<T>& part, int band) : args_(args) {
    const int column = part.column + band * kWarpRows, token = lane_index() % 4 * 2,
              own = column + lane_index() / 4 * 2;
    columns_ = args.n - own;
    tokens_ = columns_ > 0 ? part.rows - token : 0;
    to_ = args.out.data + (part.row + token) * args.out.row_stride +
          uint32_t(own) * (args.out.element == Element::kFloat32 ? 4 : 2);
    if (__builtin_expect(args.bias.data == nullptr, 1)) return;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      bias_[i] = load_float(args.bias.at(0, 0, min(column + own_weight(i), args.n - 1)), args.bias.element);
  }

  __device__ __forceinline__ void store_pairs(int fragment, const float* four, Element element) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t pair = pack_pair(four[i] + bias_[0], four[2 + i] + bias_[1], element);
      const int token = 8 * fragment + i;
      if (token < tokens_) {
        *reinterpret_cast<uint32_t*>(to_ + token * args_.out.row_stride) =
            permute(pair, pair, own_weight(0) % 2 ? 0x1032 : 0x3210);
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void store(int first, const float (&fragments)[kCount][4]) const {
    const View& out = args_.out;
    if (__builtin_expect(args_.stores_pairs, 1)) {
#pragma unroll
      for (int f = 0; f < kCount; ++f) store_pairs(first + f, fragments[f], out.element);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      const int token = 8 * (first + i / 4) + i % 2, column = own_weight(i / 2 % 2) % 2;
      if (token < tokens_ && column < columns_)
        store_float(to_ + token * out.row_stride + column * out.column_stride, out.element,
                    fragments[i / 4][i % 4] + bias_[i / 2 % 2]);
    }
  }

 private:
  const Arguments& args_;
  char* to_;
  int tokens_, columns_;  // that remain from the thread's first
  float bias_[2] = {};
};

template <class T>
__device__ __forceinline__ void finish_tile(const Arguments& args, const Part<T>& part, int warp, int band,
                                            Sums<T::kTokens>& sums) {
  constexpr int kFragments = T::kTokens / 8;
  const int pieces = args.splits * args.parts, warps = 4 * args.slabs * args.parts;
  if (pieces == 1 && args.stores_pairs) {
    const BandWriter<T> writer(args, part, band);
    const auto store_as = [&](Element element) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) writer.store_pairs(f, sums + 4 * f, element);
    };
    return args.out.element == Element::kBFloat16 ? store_as(Element::kBFloat16)
                                                  : store_as(Element::kFloat16);
  }
  // The inbox has, for each band and fragment, every piece's sums.
  float4* inbox = reinterpret_cast<float4*>(shared_bytes + args.layout.inbox) + lane_index();
  const Barrier& full = control_block().inbox_full;
  const auto send_with = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      f(i * pieces * 32, float4{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
  };
  int bands = 4 * args.slabs;
  if (args.splits == 1) {
    if (args.layout.inbox_reuses_stages()) asm volatile("bar.sync 1, %0;" ::"r"(32 * warps) : "memory");
    float4* to = inbox + (band * kFragments * pieces + part.piece) * 32;
    send_with([&](int offset, float4 four) { to[offset] = four; });
    warp_arrive(full);
  } else {
    if (args.layout.inbox_reuses_stages()) cute::cluster_arrive_relaxed(), cute::cluster_wait();
    const int place = args.by_splits.divide(band), owner = band - place * args.splits;
    const uint32_t to = address_in(owner, inbox + (place * kFragments * pieces + part.piece) * 32),
                   barrier = address_in(owner, &full);
    send_with([&](int offset, float4 four) {
      send(std::bit_cast<uint4>(four), to + offset * sizeof(float4), barrier);
    });
    bands = args.by_splits.divide(bands + args.splits - 1 - blockIdx.x);
    if (threadIdx.x == 0) full.arrive_and_expect_tx(bands * kFragments * pieces * kFragmentBytes);
    __syncwarp();
  }
  // A warp takes a few fragments of one band at a time.
  constexpr int kAtOnce = greatest(kFragments / 4, 1);
#pragma unroll 1
  for (unsigned index = warp * kAtOnce; index < bands * kFragments; index += warps * kAtOnce) {
    const BandWriter<T> writer(args, part, index / kFragments * args.splits + blockIdx.x);
    const float4* from = inbox + index * pieces * 32;
    float totals[kAtOnce][4] = {};
    wait(full, 0);
#pragma unroll kAtOnce> 1 ? 1 : 2
    for (int piece = 0; piece < pieces; ++piece, from += 32) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float4 own = from[i * pieces * 32];
        totals[i][0] += own.x, totals[i][1] += own.y, totals[i][2] += own.z, totals[i][3] += own.w;
      }
    }
    writer.store(index % kFragments, totals);
  }
}

}  // namespace fp8blk::sm90::mxfp4::decode
