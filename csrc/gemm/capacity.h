// What a planner knows of the GPU.
#pragma once

namespace fp8blk {

constexpr int kMaxCluster = 8;

// How many clusters of each size run at once, with an SM for each CTA.
struct Capacity {
  int clusters[kMaxCluster + 1];

  constexpr int sms() const { return clusters[1]; }
  bool operator==(const Capacity&) const = default;
};

// An H100 SXM's, for planning without one.
constexpr Capacity kH100Capacity{{0, 132, 66, 39, 30, 22, 17, 15, 15}};

}  // namespace fp8blk
