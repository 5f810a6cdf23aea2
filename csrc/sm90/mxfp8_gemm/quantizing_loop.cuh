// The math warps' loop over K where the weights are upconverted. A warp quantizes its 16 tokens in registers,
// in short runs of instructions between the wgmmas. The sums are those of mainloop.cuh.
#pragma once

#include "sm90/mxfp8_gemm/operands.cuh"
#include "sm90/mxfp8_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp8 {

template <class T>
class QuantizingLoop {
  static_assert(T::kStageSteps == 1);
  static constexpr int kBatch = 2;  // wgmmas that are committed together

  // A stage's tokens. Each of its two groups is two slices, of a wgmma each.
  struct Step {
    uint32_t values[2][2][4];
    __nv_bfloat162 least[2];
  };

 public:
  __device__ __forceinline__ QuantizingLoop(const Arguments& args, int warp) : stages_(args, warp) {}

  __device__ __forceinline__ void run(Sums<T>& sums, int blocks) {
    Step steps[2] = {};
    int previous = -1;  // a stage that only the running wgmmas still read
    load(steps[0]);
#pragma unroll
    for (int group = 0; group < 2; ++group) steps[0].least[group] = least_normals(steps[0].values[group]);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Step &step = steps[half], &next = steps[1 - half];
        const uint32_t weights = stages_.address(multiplied_, T::kTokenBytes);
#pragma unroll
        for (int first = 0; first < 4; first += kBatch) {
          uint32_t rows[kBatch][4];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) quantize(rows[i], step, first + i);
          if (first == 0 && block + half < blocks) load(next);
          cute::warpgroup_arrive();
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int slice = first + i;
            wgmma<8 * T::kFragments>(sums, rows[i], weights + 2 * slice, block > 0 || half > 0 || slice > 0);
          }
          cute::warpgroup_commit_batch();
#pragma unroll
          for (int slice = first; slice < first + kBatch; ++slice) {
            if (slice == 1 || slice == 2) next.least[slice - 1] = least_normals(next.values[slice - 1]);
          }
          cute::warpgroup_wait<1>();
          if (first == 0) stages_.release(previous);
        }
        previous = multiplied_, multiplied_ = stages_.after(previous);
      }
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
    stages_.release(previous);
  }

 private:
  __device__ __forceinline__ void load(Step& step) {
    stages_.wait();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) stages_.load_32_bytes(step.values[slice / 2][slice % 2], slice);
    stages_.advance();
  }

  static __device__ __forceinline__ void quantize(uint32_t (&rows)[4], const Step& step, int slice) {
    const __nv_bfloat162 least = step.least[slice / 2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows[i] = round_to_codes(step.values[slice / 2][slice % 2][i], i % 2 ? least.y : least.x);
#pragma unroll
    for (uint32_t& word : rows) cute::warpgroup_fence_operand(word);
  }

  StageReader<T> stages_;
  int multiplied_ = 0;  // the next stage to be multiplied
};

}  // namespace fp8blk::sm90::mxfp8
