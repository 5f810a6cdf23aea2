// What the math warps' two loops over K share: the instruction, and their way round the stages.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/copy_sm75.hpp>

#include "sm90/common/wgmma.cuh"
#include "sm90/mxfp8_gemm/shared_memory.cuh"

namespace fp8blk::sm90::mxfp8 {

// Four values for each fragment f: value i is of the warp's row lane / 4 + i / 2 * 8, and of the column 8 f +
// lane % 4 * 2 + i % 2. Rows are weights and columns are tokens, but in the variants with upconverted
// weights.
template <class T>
using Sums = float[4 * T::kFragments];

// sums (+)= 64 x 16 values in registers times kColumns x 16 in shared memory, which are K-major with the
// 128-byte swizzle. Their address is in units of 16 bytes.
template <int kColumns>
__device__ __forceinline__ void wgmma(float (&sums)[kColumns / 2], const uint32_t (&rows)[4],
                                      uint32_t columns, bool accumulate) {
  using Value = cutlass::bfloat16_t;
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::_16>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Value, Value, float, Shape>());
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{8 * 128 / 16} << 32;
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Mma::fma(rows[0], rows[1], rows[2], rows[3], kLayout | columns, sums[kIndices]...,
             accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kColumns / 2>{});
}

// A math warp's way round the stages.
template <class T>
class StageReader {
 public:
  __device__ __forceinline__ StageReader(const Arguments& args, int warp) : stages_(args.plan.stages) {
    // ldmatrix takes the address of 16 bytes from each lane. A stage's rows are swizzled over their width.
    constexpr int kRowBytes = T::kWeightRowBytes;
    const unsigned row = warp * 16 + lane_index() % 16, swizzle = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    rows_ = (T::kWeightPass ? 0 : T::kTokenBytes) + row * kRowBytes + (lane_index() / 16 ^ swizzle) * 16;
    const int writers = args.plan.cluster_rows * args.plan.cluster_columns;
    const uint32_t own = address_of(barriers().stage_free);
    writer_barriers_ = lane_index() >= writers ? 0
                       : writers == 1          ? own
                                               : cute::set_block_rank(own, lane_index());
  }

  // These four are of the next stage to be loaded.
  __device__ __forceinline__ int index() const { return stage_.index; }
  __device__ __forceinline__ void wait() const { stage_.wait_full(barriers().stage_full); }
  __device__ __forceinline__ void advance() { stage_.advance(stages_); }
  // The thread's four bytes of each of its two rows, and then of their next 16 bytes.
  __device__ __forceinline__ void load_32_bytes(uint32_t (&words)[4], int index) const {
    const char* from = first_stage() + stage_.index * T::kStageBytes + (rows_ ^ index * 32);
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(from), words[0], words[1],
                                  words[2], words[3]);
  }

  __device__ __forceinline__ int after(int stage) const { return stage + 1 < stages_ ? stage + 1 : 0; }

  // As wgmma takes it.
  static __device__ __forceinline__ uint32_t address(int stage, int offset) {
    return wgmma_address(first_stage() + stage * T::kStageBytes + offset);
  }

  // Lane i tells the i-th CTA that writes into this one's stages.
  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; setp.ge.and.s32 p, %2, 0, p;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(writer_barriers_ +
                                                                    stage * int{sizeof(Barrier)}),
        "r"(writer_barriers_), "r"(stage)
        : "memory");
  }

 private:
  const int& stages_;
  int rows_;                  // the thread's offset in a stage
  uint32_t writer_barriers_;  // 0 in lanes with no CTA to tell
  Cursor stage_;
};

}  // namespace fp8blk::sm90::mxfp8
