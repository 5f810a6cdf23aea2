// What a server does between the QKV projection and attention, in one launch.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace fp8blk {

// A thread holds 16 bytes of a head.
constexpr int kHeadValuesPerThread = 8;

// [blocks, heads, slots of a block, a key and then its value]. Strides are in bytes.
struct PagedCache {
  char* data = nullptr;
  int64_t block_stride = 0, head_stride = 0, slot_stride = 0;
  int block_slots = 1;
  int64_t slots = 0;
};

struct RotateAndCacheParams {
  int tokens, query_heads, key_heads;
  int head_size;  // 64, 128 or 256
  View q, k, v;   // a batch for each token, and a row for each head
  View positions;
  View cos_sin;  // a row for each position: its cosines, and then its sines
  int64_t position_count;
  int rotary_size;
  bool interleaved;         // whether neighbours are rotated together, and not the two halves
  View q_weight, k_weight;  // of the heads' RMSNorm, or none
  float norm_eps;
  PagedCache cache;
  View slots;
  int cached_tokens;  // those that have a slot; the rest are padding
};

void launch_rotate_and_cache(const RotateAndCacheParams& params, cudaStream_t stream);

}  // namespace fp8blk
