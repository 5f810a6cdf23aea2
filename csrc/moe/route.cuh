// How a warp routes one token. Lane l has the experts l, l + 32 and so on, and ends with the l-th choice.
#pragma once

#include <cfloat>
#include <type_traits>

#include "common/elements.cuh"
#include "common/warp_sum.cuh"
#include "moe/route.h"

namespace fp8blk {

// Turns the logits of one token into scores.
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const RouteParams& params, const char* logits, int experts)
      : scoring_(params.scoring) {
    if (scoring_ != Scoring::kSoftmax) return;
    const auto for_each_logit = [&](auto f) {
#pragma unroll 1
      for (int expert = threadIdx.x % 32; expert < experts; expert += 32)
        f(load_float(logits + expert * params.logits.column_stride, params.logits.element));
    };
    for_each_logit([&](float logit) { largest_ = fmaxf(largest_, logit); });
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      largest_ = fmaxf(largest_, __shfl_xor_sync(~0u, largest_, distance));
    for_each_logit([&](float logit) { sum_ = __fadd_rn(sum_, expf(logit - largest_)); });
    sum_ = sum_over_lanes(sum_);
  }

  __device__ __forceinline__ float operator()(float logit) const {
    if (scoring_ == Scoring::kSqrtSoftplus) return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
    const bool softmax = scoring_ == Scoring::kSoftmax;
    const float power = expf(softmax ? logit - largest_ : -logit);
    return (softmax ? power : 1) / (softmax ? sum_ : __fadd_rn(1, power));
  }

 private:
  Scoring scoring_;
  float largest_ = -INFINITY, sum_ = 0;
};

// The experts that are still in the running. A key has the order of its merit, with NaN on top; 0 is no
// expert.
template <int kPerLane>
struct Candidates {
  uint32_t keys[kPerLane];

  static __device__ __forceinline__ int expert(int i) { return 32 * i + threadIdx.x % 32; }

  static __device__ __forceinline__ uint32_t key_of(float merit) {
    const uint32_t bits = __float_as_uint(__fadd_rn(merit, 0));  // -0 becomes 0, and any NaN the highest one
    return bits >> 31 ? ~bits : bits | 1u << 31;
  }
  static __device__ __forceinline__ float merit_of(uint32_t key) {
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
  }

  struct Best {
    uint32_t key;
    int expert;
  };

  __device__ __forceinline__ Best take_best() {
    Best own{keys[0], expert(0)};
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) {
      if (keys[i] > own.key) own = {keys[i], expert(i)};
    }
    const uint32_t key = __reduce_max_sync(~0u, own.key);
    const int winner = __reduce_min_sync(~0u, own.key == key ? own.expert : INT32_MAX);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = expert(i) == winner ? 0 : keys[i];
    return {key, winner};
  }

  __device__ __forceinline__ void keep_best_groups(const RouteParams& params) {
    const int lane = threadIdx.x % 32, size = params.experts / params.groups;
    uint32_t own = 0;  // the key of the lane's group
#pragma unroll 1
    for (int group = 0; group < params.groups; ++group) {
      Candidates members;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        members.keys[i] = unsigned(expert(i) - group * size) < size ? keys[i] : 0;
      uint32_t key = members.take_best().key;
      if (params.bias.data != nullptr && size > 1)
        key = key_of(merit_of(key) + merit_of(members.take_best().key));
      if (lane == group) own = key;
    }
    Candidates<1> groups{own};
    Candidates kept{};
#pragma unroll 1
    for (int rank = 0; rank < params.top_groups; ++rank) {
      const int first = groups.take_best().expert * size;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (unsigned(expert(i) - first) < size) kept.keys[i] = keys[i];
      }
    }
    *this = kept;
  }
};

// Calls `f` with the least constant, up to kMost, of experts for each lane that covers them all.
#pragma nv_exec_check_disable
template <int kMost, int kPerLane = 4, class F>
FP8BLK_HOST_DEVICE void with_experts_per_lane(int experts, F f) {
  if constexpr (kPerLane < kMost) {
    if (experts > 32 * kPerLane) return with_experts_per_lane<kMost, 2 * kPerLane>(experts, f);
  }
  f(std::integral_constant<int, kPerLane>{});
}

// The lane's choice, or -1. For a negative token it runs through the same code, and reads no memory.
template <int kPerLane>
__device__ __forceinline__ int choose_experts(const RouteParams& params, int token) {
  using Own = Candidates<kPerLane>;
  const int experts = token < 0 ? 0 : params.experts;
  const char* logits = params.logits.row(0, token);
  const auto load = [&](const char* row, const View& view, uint32_t (&bits)[kPerLane]) {
    with_bits_type(view.element, [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const char* from = row + Own::expert(i) * view.column_stride;
        bits[i] = Own::expert(i) < experts ? *reinterpret_cast<const Bits*>(from) : 0;
      }
    });
  };
  const auto to_float = [](uint32_t bits, Element element) {
    return element == Element::kFloat16 ? bits_to_float(bits, Element::kFloat16)
                                        : __uint_as_float(element == Element::kFloat32 ? bits : bits << 16);
  };
  const bool is_padding =
      token >= 0 && params.is_padding.data != nullptr && *params.is_padding.at(0, 0, token);
  uint32_t logit_bits[kPerLane], bias_bits[kPerLane];
  load(logits, params.logits, logit_bits);
  if (params.bias.data != nullptr) load(params.bias.data, params.bias, bias_bits);

  // Without a bias the logits have the scores' order, and no ties that rounding made.
  float merits[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) merits[i] = to_float(logit_bits[i], params.logits.element);
  if (params.bias.data != nullptr) {
    const Scorer score(params, logits, experts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      merits[i] = __fadd_rn(score(merits[i]), to_float(bias_bits[i], params.bias.element));
  }
  Own candidates;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    candidates.keys[i] = Own::expert(i) < experts ? Own::key_of(merits[i]) : 0;
  if (params.top_groups < params.groups) candidates.keep_best_groups(params);

  int choice = -1;
#pragma unroll 1
  for (int rank = 0; rank < params.top_k; ++rank) {
    const int best = candidates.take_best().expert;
    if (threadIdx.x % 32 == rank) choice = best;
  }
  return is_padding ? -1 : choice;
}

// Stores the lanes' choices, and their weights.
__device__ __forceinline__ void store_choices(const RouteParams& params, int token, int choice) {
  const char* logits = params.logits.row(0, token);
  const float logit =
      load_float(logits + max(choice, 0) * params.logits.column_stride, params.logits.element);
  // Softmax's sum then cancels, and the first choice has the largest logit.
  const bool among_chosen =
      params.scoring == Scoring::kSoftmax && params.renormalize && params.bias.data == nullptr;
  const float score =
      among_chosen ? expf(logit - __shfl_sync(~0u, logit, 0)) : Scorer(params, logits, params.experts)(logit);
  float weight = choice < 0 ? 0 : score;
  if (params.renormalize) {
    const float sum = sum_over_lanes(weight);
    weight /= sum < FLT_MIN ? FLT_MIN : sum;
  }
  if (const int lane = threadIdx.x % 32; lane < params.top_k) {
    const int64_t slot = int64_t{token} * params.top_k + lane;
    params.ids[slot] = choice, params.weights[slot] = weight;
  }
}

}  // namespace fp8blk
