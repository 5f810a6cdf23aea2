// The skeleton of a kernel's planner: it enumerates plans, chooses by their estimates, describes the choice
// and caches it. A plan is a compiled variant of the kernel and how to launch it. Plain C++.
//
// A kernel's policy gives the types Request and Plan, its table kVariants, and these static functions:
//
//   clusterings(variant, request)             how the variant may be clustered; none if it cannot serve
//   add_plans(plans, plan, request, capacity) completes a variant and a clustering in each way that works
//   prune(plans, request, capacity)           applies the rules that overrule the estimates
//   estimate(request, plan, capacity)         microseconds
//   shared_split(request, capacity)           the split of K that `linear` and `gemm` both take, or kAnySplit
//   describe_variant(plan)
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "gemm/capacity.h"
#include "gemm/params.h"

namespace fp8blk {

constexpr int kAnySplit = 0;

// A cluster's CTAs either split a tile's K, or have neighbouring tiles and multicast what they share.
struct Clusterings {
  int most_splits = 0;  // 1 is a CTA alone
  bool two_down = false, two_across = false, two_by_two = false;
};

template <class Policy>
struct Planner {
  using Request = typename Policy::Request;
  using Plan = typename Policy::Plan;

  struct Choice {
    Plan plan;
    double microseconds = INFINITY;
  };

  // Every plan that computes the request correctly and is worth a look.
  static std::vector<Plan> candidates(const Request& request, const Capacity& capacity) {
    std::vector<Plan> plans;
    for (int variant = 0; variant < std::ssize(Policy::kVariants); ++variant) {
      const Clusterings ways = Policy::clusterings(Policy::kVariants[variant], request);
      const auto add = [&](int splits, int rows, int columns) {
        const Plan plan{
            .variant = variant, .splits = splits, .cluster_rows = rows, .cluster_columns = columns};
        Policy::add_plans(plans, plan, request, capacity);
      };
      const int most_splits = std::min({ways.most_splits, kMaxCluster, request.shape.k_blocks()});
      for (int splits = 1; splits <= most_splits; ++splits) add(splits, 1, 1);
      if (ways.two_down) add(1, 2, 1);
      if (ways.two_across) add(1, 1, 2);
      if (ways.two_by_two) add(1, 2, 2);
    }
    Policy::prune(plans, request, capacity);
    return plans;
  }

  static Choice fastest(const std::vector<Plan>& plans, const Request& request, const Capacity& capacity,
                        int splits) {
    Choice best;
    for (const Plan& plan : plans) {
      if (splits != kAnySplit && plan.splits != splits) continue;
      const double time = Policy::estimate(request, plan, capacity);
      if (time < best.microseconds) best = {plan, time};
    }
    return best;
  }

  // Only the split of K changes the bits, and `linear` must give those of `quantize` and then `gemm`.
  static Plan choose(const Request& request, const Capacity& capacity) {
    return fastest(candidates(request, capacity), request, capacity, Policy::shared_split(request, capacity))
        .plan;
  }

  // The same from a small cache for each thread. Choosing takes some 100 microseconds, and a model repeats a
  // few shapes.
  static Plan cached(const Request& request, const Capacity& capacity) {
    struct Entry {
      Capacity capacity{};
      Request request;
      Plan plan;
    };
    constexpr int kSlotBits = 9;
    thread_local std::vector<Entry> entries(1 << kSlotBits);
    const GemmShape& shape = request.shape;
    uint64_t hash = 2 * request.can_quantize + shape.swiglu;
    const auto mix = [&](int value) { hash = (hash ^ hash >> 29 ^ value) * 0x9E3779B97F4A7C15; };
    mix(shape.m), mix(shape.n), mix(shape.k), mix(capacity.sms());
    if constexpr (requires { request.expected_m; }) mix(request.expected_m);
    Entry& entry = entries[hash >> (64 - kSlotBits)];
    if (entry.capacity != capacity || entry.request != request)
      entry = {capacity, request, choose(request, capacity)};
    return entry.plan;
  }

  static std::string describe(const Plan& plan) {
    using std::to_string;
    std::string text = Policy::describe_variant(plan);
    if (plan.splits > 1) text += ", K split in " + to_string(plan.splits);
    if (plan.cluster_size() > plan.splits)
      text += ", multicast over " + to_string(plan.cluster_rows) + " x " + to_string(plan.cluster_columns);
    return text + ", " + to_string(plan.stages) + " stages, " +
           to_string(plan.clusters * plan.cluster_size()) + " CTAs";
  }
};

// The most clusters of a size that a request may occupy. A `num_sms` of 0 is all.
inline int cluster_limit(const Capacity& capacity, int num_sms, int cluster_size) {
  const int clusters = capacity.clusters[cluster_size];
  return num_sms > 0 ? std::min(clusters, num_sms / cluster_size) : clusters;
}

}  // namespace fp8blk
