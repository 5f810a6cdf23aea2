// The streaming quantizer: takes a few SMs for itself, and makes the tokens piece by piece while the GEMM
// runs on the others. The GEMM does not wait for this kernel to end, but for each piece's flag.
//
// Each warp works alone, a lane to a row. TMA brings a piece into the warp's buffer; once that is in
// registers, the next may come. One more warp raises the flags, since the fence that this takes would stall
// the others for as long as they work. The GEMM starts only when every CTA here is running and has cleared
// its flags, and nothing here waits for the GEMM, so the two cannot deadlock.
#include <cute/arch/copy_sm90_tma.hpp>

#include "common/launch.cuh"
#include "common/tensor_map.h"
#include "sm90/common/tma.cuh"
#include "sm90/fp8_gemm/gemm.h"
#include "sm90/fp8_gemm/row_group.cuh"

namespace fp8blk::sm90::fp8 {
namespace {

constexpr int kWarps = kStreamingWarps, kThreads = 32 * (kWarps + 1);
constexpr int kBoxBytes = kPieceRows * 128;  // rows of 128 bytes, swizzled: half a piece, or its codes

struct Buffers {
  char values[kWarps][2 * kBoxBytes], codes[kWarps][kBoxBytes];
  Barrier full[kWarps];
  uint32_t stored[kWarps];  // counts the pieces that have reached global memory
};

struct StreamArguments {
  CUtensorMap x_map, codes_map;
  TokenStream stream;
  View scales;
  uint32_t* flags;
  int m;
  unsigned staying_ctas;
  ScaleFormat format;
};

extern __shared__ __align__(1024) char shared_bytes[];

__device__ __forceinline__ Buffers& buffers() { return *reinterpret_cast<Buffers*>(shared_bytes); }

// A working warp's pieces. CTAs past those that stay take part in the first round alone.
class Share {
 public:
  __device__ __forceinline__ Share(const StreamArguments& args, int warp)
      : stream_(args.stream),
        first_(blockIdx.x * kWarps + warp),
        step_(args.staying_ctas * kWarps),
        skip_(blockIdx.x < args.staying_ctas ? gridDim.x * kWarps - step_ : stream_.count()) {}

  __device__ __forceinline__ bool has(unsigned round) const { return index(round) < stream_.count(); }
  __device__ __forceinline__ TokenStream::Piece at(unsigned round) const { return stream_.at(index(round)); }

 private:
  __device__ __forceinline__ unsigned index(unsigned round) const {
    return first_ + round * step_ + (round > 0 ? skip_ : 0);
  }

  const TokenStream& stream_;
  const unsigned first_, step_, skip_;
};

template <Element kElement>
__device__ __forceinline__ void quantize_share(const StreamArguments& args, int warp) {
  char *values = buffers().values[warp], *codes = buffers().codes[warp];
  Barrier& full = buffers().full[warp];
  const bool leader = lane_index() == 0;
  const Share share(args, warp);

  TokenStream::Piece upcoming =
      share.has(lane_index()) ? share.at(lane_index()) : TokenStream::Piece{};  // for 32 rounds
  const auto piece_of = [&](unsigned round) {
    if (round > 0 && round % 32 == 0 && share.has(round + lane_index()))
      upcoming = share.at(round + lane_index());
    return TokenStream::Piece{__shfl_sync(~0u, upcoming.row_piece, round % 32),
                              __shfl_sync(~0u, upcoming.block, round % 32)};
  };
  const auto load = [&](TokenStream::Piece piece) {
    full.arrive_and_expect_tx(2 * kBoxBytes);
    for (int half = 0; half < 2; ++half) {
      cute::SM90_TMA_LOAD_3D::copy(&args.x_map, reinterpret_cast<uint64_t*>(&full),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST), values + half * kBoxBytes,
                                   piece.block * kBlockK + half * kBlockK / 2, piece.row_piece * kPieceRows,
                                   0);
    }
  };
  const auto report = [&](unsigned pieces) {
    if (leader) {
      asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");  // CuTe's waits only until they are read
      asm volatile("st.release.cta.u32 [%0], %1;" ::"l"(&buffers().stored[warp]), "r"(pieces) : "memory");
    }
    __syncwarp();
  };

  if (leader) {
    full.init(1), buffers().stored[warp] = 0;
    cutlass::arch::fence_barrier_init();
    prefetch_descriptor(warp % 2 == 0 ? &args.x_map : &args.codes_map);
  }
  __syncwarp();
  wait_for_previous_kernel();
  if (share.has(lane_index())) args.flags[args.stream.flag_of(upcoming)] = 0;
  for (unsigned round = 32 + lane_index(); share.has(round); round += 32)
    args.flags[args.stream.flag_of(share.at(round))] = 0;
  TokenStream::Piece next = piece_of(0);
  if (leader && share.has(0)) load(next);
  __syncwarp();
  asm volatile("bar.arrive 0, %0;" ::"n"(kThreads) : "memory");

  for (unsigned round = 0; share.has(round); ++round) {
    const TokenStream::Piece piece = next;
    wait(full, round % 2);
    const RowGroup<kElement> group(values, kBoxBytes, args.format);
    cutlass::arch::fence_view_async_shared();  // orders these loads before TMA's refill
    const int row = piece.row_piece * kPieceRows + lane_index();
    if (row < args.m) *reinterpret_cast<float*>(args.scales.at(0, row, piece.block)) = group.scale();
    __syncwarp();
    next = piece_of(round + 1);
    if (leader && share.has(round + 1)) load(next);
    __syncwarp();

    uint4 strips[kStripsInGroup];
#pragma unroll
    for (int i = 0; i < kStripsInGroup; ++i) strips[i] = group.codes(i);
    report(round);
#pragma unroll
    for (int i = 0; i < kStripsInGroup; ++i) own_chunk(codes, i) = strips[i];
    cute::tma_store_fence();
    __syncwarp();
    if (leader) {
      cute::SM90_TMA_STORE_3D::copy(&args.codes_map, codes, piece.block * kBlockK, row, 0);
      cute::tma_store_arrive();
    }
    // The GEMM waits for the first pieces. The others are reported a round late, which stalls nobody.
    if (round == 0 || !share.has(round + 1)) report(round + 1);
  }
}

// A lane for each working warp.
__device__ __forceinline__ void raise_flags(const StreamArguments& args) {
  const int warp = lane_index() % kWarps;
  const Share share(args, warp);
  asm volatile("bar.sync 0, %0;" ::"n"(kThreads) : "memory");  // the working warps have cleared their flags
  __threadfence();
  let_next_kernel_start();
  int next_flag = share.has(0) ? args.stream.flag_of(share.at(0)) : 0;
  for (unsigned raised = 0; __any_sync(~0u, share.has(raised));) {
    uint32_t stored;
    asm volatile("ld.acquire.cta.u32 %0, [%1];" : "=r"(stored) : "l"(&buffers().stored[warp]) : "memory");
    if (!__any_sync(~0u, stored > raised)) {
      __nanosleep(100);
      continue;
    }
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
    while (raised < stored) {
      if (lane_index() < kWarps)
        asm volatile("st.relaxed.gpu.global.u32 [%0], 1;" ::"l"(args.flags + next_flag) : "memory");
      if (share.has(++raised)) next_flag = args.stream.flag_of(share.at(raised));
    }
  }
}

template <Element kElement>
__global__ void __launch_bounds__(kThreads, 1) stream_tokens(const __grid_constant__ StreamArguments args) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < kWarps) {
    quantize_share<kElement>(args, warp);
  } else {
    raise_flags(args);
  }
}

}  // namespace

void launch_token_stream(const View& x, const GemmParams& params, const Plan& plan, cudaStream_t stream) {
  const GemmShape& shape = params.shape;
  StreamArguments args{.stream = plan.token_stream(shape),
                       .scales = params.a_scales,
                       .flags = params.token_flags,
                       .m = shape.m,
                       .staying_ctas = unsigned(plan.quantizer_sms),
                       .format = params.scale_format};
  const auto describe = [&](CUtensorMap& map, const View& view, CUtensorMapDataType type) {
    encode_tensor_map(map, view,
                      {type, shape.k, shape.m, 1, 128 / bytes_of(view.element), kPieceRows,
                       CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  };
  describe(args.x_map, x, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  describe(args.codes_map, params.a, CU_TENSOR_MAP_DATA_TYPE_UINT8);
  // Each CTA that stays has pieces of its own, which the GEMM would wait for in vain if it were left out.
  const int size = plan.cluster_size();
  const int ctas = greatest(plan.quantizer_sms,
                            plan.quantizer_starts_wide ? capacity_of(stream).clusters[size] * size : 0);
  // In the GEMM's clusters, so that the SMs that are left over make whole clusters too.
  launch(
      x.element == Element::kBFloat16 ? stream_tokens<Element::kBFloat16> : stream_tokens<Element::kFloat16>,
      {dim3(ctas), kThreads, sizeof(Buffers), size}, stream, args);
}

}  // namespace fp8blk::sm90::fp8
