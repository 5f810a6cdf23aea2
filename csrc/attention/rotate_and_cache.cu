// Each CTA has some heads of one token. A head lies in neighbouring lanes of one warp, so the norm's sum and
// the rotation's partner are shuffles.
#include "attention/rotate_and_cache.h"
#include "common/elements.cuh"
#include "common/launch.cuh"

namespace fp8blk {
namespace {

constexpr int kThreads = 256;
constexpr int kValues = kHeadValuesPerThread;
constexpr int kBytes = 2 * kValues;

template <Element kElement>
__device__ __forceinline__ void widen(uint4 bits, float (&values)[kValues]) {
  const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = bits_to_float(pairs[i / 2] >> i % 2 * 16 & 0xFFFF, kElement);
}

template <Element kElement>
__device__ __forceinline__ uint4 narrow(const float (&x)[kValues]) {
  return {pack_pair(x[0], x[1], kElement), pack_pair(x[2], x[3], kElement), pack_pair(x[4], x[5], kElement),
          pack_pair(x[6], x[7], kElement)};
}

template <class T>
__device__ __forceinline__ T load(const char* address) {
  return *reinterpret_cast<const T*>(address);
}

template <Element kElement>
__global__ void __launch_bounds__(kThreads)
    rotate_and_cache(const __grid_constant__ RotateAndCacheParams p, int token_ctas) {
  const int token = blockIdx.x / token_ctas, thread = blockIdx.x % token_ctas * kThreads + threadIdx.x;
  const int lanes = p.head_size / kValues;
  const int head = thread >> (__ffs(lanes) - 1), lane = thread & (lanes - 1);
  const int key_head = head - p.query_heads, value_head = key_head - p.key_heads;
  const bool is_query = key_head < 0, is_value = value_head >= 0, is_live = value_head < p.key_heads;
  const char* weight = is_value ? nullptr : is_query ? p.q_weight.data : p.k_weight.data;
  const bool is_cached = is_live && !is_query && token < p.cached_tokens;
  const int half_lanes = p.rotary_size / (2 * kValues);
  const bool is_rotated = !is_value && lane < 2 * half_lanes, is_second_half = lane >= half_lanes;
  const int angle_offset =
      p.interleaved ? lane * kBytes / 2 : (is_second_half ? lane - half_lanes : lane) * kBytes;
  if (token == 0 && weight) asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + lane * kBytes));
  // The next kernel is the host's, and may count on this one having ended, so it is not let start early.
  wait_for_previous_kernel();

  char* const own = lane * kBytes + (is_query   ? p.q.row(token, head)
                                     : is_value ? p.v.row(token, value_head)
                                                : p.k.row(token, key_head));
  uint4 bits = is_live ? load<uint4>(own) : uint4{};
  const uint4 weight_bits = weight ? load<uint4>(weight + lane * kBytes) : uint4{};
  const int64_t slot = is_cached ? load<int64_t>(p.slots.at(0, 0, token)) : -1;
  uint4 cos_bits{}, sin_bits{};
  if (is_rotated) {
    const int64_t position = load<int64_t>(p.positions.at(0, 0, token));
    const char* angles = p.cos_sin.row(0, clamped<int64_t>(position, 0, p.position_count - 1)) + angle_offset;
    if (p.interleaved) {
      const uint2 cos = load<uint2>(angles), sin = load<uint2>(angles + p.rotary_size);
      cos_bits = {cos.x, cos.y}, sin_bits = {sin.x, sin.y};
    } else {
      cos_bits = load<uint4>(angles), sin_bits = load<uint4>(angles + p.rotary_size);
    }
  }

  float x[kValues];
  widen<kElement>(bits, x);
  if (p.q_weight.data) {
    float squares = 0, factors[kValues];
    for (const float value : x) squares += value * value;
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      squares += __shfl_xor_sync(~0u, squares, distance);
    const float inverse_rms = rsqrtf(squares / p.head_size + p.norm_eps);
    widen<kElement>(weight_bits, factors);
#pragma unroll
    for (int i = 0; i < kValues; ++i) x[i] *= inverse_rms * factors[i];
  }

  float cos[kValues], sin[kValues], y[kValues];
  widen<kElement>(cos_bits, cos), widen<kElement>(sin_bits, sin);
  const int partner = is_second_half ? lane - half_lanes : lane + half_lanes;
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    if (p.interleaved) {
      y[i] = x[i] * cos[i / 2] + (i % 2 ? x[i ^ 1] : -x[i ^ 1]) * sin[i / 2];
    } else {
      const float other = __shfl_sync(~0u, x[i], partner, lanes);
      y[i] = x[i] * cos[i] + (is_second_half ? other : -other) * sin[i];
    }
    if (!is_rotated) y[i] = x[i];
  }
  if (!is_value) *reinterpret_cast<uint4*>(own) = bits = narrow<kElement>(y);

  const PagedCache& cache = p.cache;
  if (slot >= 0 && slot < cache.slots) {
    const uint32_t block = uint32_t(slot) / cache.block_slots, place = uint32_t(slot) % cache.block_slots;
    char* const entry = cache.data + block * cache.block_stride + place * cache.slot_stride +
                        (is_value ? value_head : key_head) * cache.head_stride;
    reinterpret_cast<uint4*>(entry)[is_value ? lanes + lane : lane] = bits;
  }
}

}  // namespace

void launch_rotate_and_cache(const RotateAndCacheParams& params, cudaStream_t stream) {
  const int heads = params.query_heads + 2 * params.key_heads;
  const int token_ctas = ceil_div(heads * (params.head_size / kValues), kThreads);
  const auto kernel = params.q.element == Element::kBFloat16 ? rotate_and_cache<Element::kBFloat16>
                                                             : rotate_and_cache<Element::kFloat16>;
  launch(kernel, {dim3(params.tokens * token_ctas), kThreads}, stream, params, token_ctas);
}

}  // namespace fp8blk
