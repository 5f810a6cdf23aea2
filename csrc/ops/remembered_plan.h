// Choosing a plan takes some 100 microseconds, and a model repeats a few shapes.
#pragma once

#include <vector>

#include "gemm/sm90/gemm.h"

namespace fp8blk::ops {

// What choose_plan() gives for the request, from a small cache for each thread. The device must be current.
template <class Request>
auto remembered_plan(const Request& request, int device) {
  struct Entry {
    int device = -1;
    Request request;
    decltype(choose_plan(request, sm90::kH100Capacity)) plan;
  };
  constexpr int kSlotBits = 9;
  thread_local std::vector<Entry> entries(1 << kSlotBits);
  uint64_t hash = request.can_quantize;
  const auto mix = [&](int value) { hash = (hash ^ hash >> 29 ^ value) * 0x9E3779B97F4A7C15; };
  mix(request.shape.m), mix(request.shape.n), mix(request.shape.k);
  if constexpr (requires { request.expected_m; }) mix(request.expected_m), mix(request.shape.gated);
  Entry& entry = entries[hash >> (64 - kSlotBits)];
  if (entry.device != device || entry.request != request) {
    entry = {device, request, choose_plan(request, sm90::capacity_of(device))};
  }
  return entry.plan;
}

}  // namespace fp8blk::ops
