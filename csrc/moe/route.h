// From tokens to logits, and from logits to each token's experts.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace fp8blk {

// logits = x @ weight.T + bias.
struct RouterParams {
  int tokens, experts, columns;
  View x, weight;
  View bias;  // optional
  View logits;

  bool suits_tensor_cores() const {
    return x.element == weight.element && bytes_of(x.element) == 2 && columns % 8 == 0 &&
           x.has_aligned_rows(2) && weight.has_aligned_rows(2);
  }
};

// A token's logits have the same bits whatever the number of tokens.
void launch_router(const RouterParams& params, cudaStream_t stream);

// A warp routes a token, and has a lane for each of its groups and for each of its choices.
constexpr int kMaxRoutedExperts = 1024, kMaxRoutedGroups = 32, kMaxRoutedTopK = 32;

enum class Scoring : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouteParams {
  int tokens, experts, top_k;
  int groups, top_groups;  // 1 and 1 without groups
  Scoring scoring;
  bool renormalize;
  View logits;
  View bias, is_padding;     // optional vectors; the second has a byte for each token
  int* ids = nullptr;        // [tokens, top_k], dense
  float* weights = nullptr;  // the same
};

void launch_route(const RouteParams& params, cudaStream_t stream);

// Both steps.
struct Router {
  RouterParams product;
  RouteParams route;
};

}  // namespace fp8blk
