// The math warps' way round the stages and the chunks of scales. A warp issues only one instruction every few
// cycles, and while it does its bookkeeping it starts no wgmma, so every address is kept running.
#pragma once

#include "sm90/fp8_gemm/promotion.cuh"

namespace fp8blk::sm90::fp8 {

template <class T>
class Operands {
 public:
  __device__ __forceinline__ Operands(const Arguments& args, int warp)
      // Through a shuffle, or ptxas would work the address out again at each use, from a slow register.
      : control_(__shfl_sync(~0u, cute::cast_smem_ptr_to_uint(&control_block()), 0)),
        first_codes_(wgmma_address(control_, kControlBytes)),
        end_(args.plan.stages * kStep) {
    const Shared<T> shared{args.layout};
    const int writers = args.plan.cluster_rows * args.plan.cluster_columns;
    const uint32_t own = control_ + offsetof(Control, stage_free);
    writer_barriers_ = recomputed_from(lane_index() >= writers ? 0
                                       : writers == 1          ? own
                                                               : cute::set_block_rank(own, lane_index()));
    token_scales_ = (T::kQuantizes ? shared.made_scales(0) : shared.token_scales(0)) +
                    PartialScales<T>::first_token(warp);
    weight_scales_ = shared.weight_scales(0) + PartialScales<T>::first_weight(warp);
  }

  // A stage is known by its barrier's offset among the stages' barriers.
  __device__ __forceinline__ uint32_t acquire() {
    wait(control_ + offsetof(Control, stage_full) + stage_, stage_phase_);
    const uint32_t stage = stage_;
    if ((stage_ += kStep) == end_) stage_ = 0, stage_phase_ ^= 1;
    return stage;
  }

  // A branch that is never taken. ptxas moves nothing from after it to between the wgmmas before it.
  __device__ __forceinline__ void end_basic_block() const {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %0, 0; AGAIN: @p nanosleep.u32 1; @p bra.uni AGAIN; }" ::"r"(end_)
        : "memory");
  }

  // As wgmma takes an address.
  __device__ __forceinline__ uint32_t codes(uint32_t stage) const {
    return first_codes_ + stage * (T::kCodeBytes / 16 / kStep);
  }

  // Lane i tells the i-th CTA that writes into this one's stages. A branch here would delay the promotion.
  __device__ __forceinline__ void release(uint32_t stage) const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
            writer_barriers_ + stage),
        "r"(writer_barriers_)
        : "memory");
  }

  // A tile starts with a chunk of its own, and gives up its last one however little it used.
  __device__ __forceinline__ void acquire_chunk() const {
    wait(control_ + offsetof(Control, chunk_full) + chunk_, chunk_phase_);
  }

  // For when all the scales that were read have been used.
  __device__ __forceinline__ void release_chunk() {
    warp_arrive(control_ + offsetof(Control, chunk_free) + chunk_);
    advance_chunk();
  }

  // `last_read` depends on every scale whose load may still be under way.
  __device__ __forceinline__ void release_chunk_after(uint32_t last_read) {
    warp_arrive_after(last_read, control_ + offsetof(Control, chunk_free) + chunk_);
    advance_chunk();
  }

  __device__ __forceinline__ void skip_token_scales(int count) { token_scales_ += count; }

  __device__ __forceinline__ const float* weight_scales() const { return weight_scales_; }

  // `part` counts from the chunk's start. The variants that quantize find their token scales in the stage,
  // and so must have acquired it.
  __device__ __forceinline__ PartialScales<T> scales(uint32_t stage, int slab, int part) const {
    PartialScales<T> scales;
    const uint32_t made = stage * (T::kParts * T::kTokens / kStep) + unsigned(part) % T::kParts * T::kTokens;
    scales.load(token_scales_ + (T::kQuantizes ? made : part * T::kTokenScalePitch),
                weight_scales_ + part * T::kWeightScaleSlots, slab);
    return scales;
  }

 private:
  static constexpr uint32_t kStep = sizeof(Barrier);

  __device__ __forceinline__ void advance_chunk() {
    if ((chunk_ += kStep) == kChunkSlots * kStep) chunk_ = 0, chunk_phase_ ^= 1;
    const int floats = chunk_ == 0 ? (1 - kChunkSlots) * T::kChunkFloats : T::kChunkFloats;
    weight_scales_ += floats, token_scales_ += T::kQuantizes ? 0 : floats;
  }

  const uint32_t control_, first_codes_, end_;
  uint32_t writer_barriers_;  // 0 in lanes with no CTA to tell
  uint32_t stage_ = 0, stage_phase_ = 0, chunk_ = 0, chunk_phase_ = 0;
  const float *token_scales_, *weight_scales_;
};

}  // namespace fp8blk::sm90::fp8
