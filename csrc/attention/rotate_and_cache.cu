// A head lies in neighbouring lanes of one warp, so the norm's sum and the rotation's partner are shuffles.
// With many tokens those lanes take several heads of a token, which keeps enough loads in flight for DRAM.
#include "attention/rotate_and_cache.h"
#include "common/elements.cuh"
#include "common/global_memory.cuh"
#include "common/launch.cuh"

namespace fp8blk {
namespace {

constexpr int kThreads = 256, kManyHeads = 4;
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

// Scales the head to unit RMS, and by its weight.
template <Element kElement>
__device__ __forceinline__ void normalize(const RotateAndCacheParams& p, uint4 weight, float (&x)[kValues]) {
  float squares = 0, factors[kValues];
  for (const float value : x) squares = __fmaf_rn(value, value, squares);
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < p.head_size / kValues) squares += __shfl_xor_sync(~0u, squares, distance);
  }
  const float inverse_rms = rsqrtf(__fmaf_rn(squares, __fdividef(1, p.head_size), p.norm_eps));
  widen<kElement>(weight, factors);
#pragma unroll
  for (int i = 0; i < kValues; ++i) x[i] = __fmul_rn(x[i], __fmul_rn(inverse_rms, factors[i]));
}

// A lane's part in the rotary embedding of one token.
template <Element kElement>
class Rotation {
 public:
  __device__ __forceinline__ Rotation(const RotateAndCacheParams& p, int lane)
      : p_(p), lane_(lane), half_lanes_(p.rotary_size / (2 * kValues)) {}

  __device__ __forceinline__ void prefetch_angles(int64_t position) const {
    if (is_rotated()) prefetch_to_l2(cosines(position)), prefetch_to_l2(cosines(position) + p_.rotary_size);
  }

  __device__ __forceinline__ void load_angles(int64_t position) {
    if (!is_rotated()) return;
    const char *cos = cosines(position), *sin = cos + p_.rotary_size;
    if (p_.interleaved) {
      const uint2 c = load<uint2>(cos), s = load<uint2>(sin);
      cos_ = {c.x, c.y}, sin_ = {s.x, s.y};
    } else {
      cos_ = load<uint4>(cos), sin_ = load<uint4>(sin);
    }
  }

  // The whole warp calls.
  __device__ __forceinline__ uint4 rotated(const float (&x)[kValues]) const {
    float cos[kValues], sin[kValues], y[kValues];
    widen<kElement>(cos_, cos), widen<kElement>(sin_, sin);
    if (p_.interleaved) {
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        y[i] = __fmaf_rn(x[i], cos[i / 2], __fmul_rn(i % 2 ? x[i ^ 1] : -x[i ^ 1], sin[i / 2]));
    } else {
      const int partner = is_second_half() ? lane_ - half_lanes_ : lane_ + half_lanes_;
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const float other = __shfl_sync(~0u, x[i], partner, p_.head_size / kValues);
        y[i] = __fmaf_rn(x[i], cos[i], __fmul_rn(is_second_half() ? other : -other, sin[i]));
      }
    }
    return is_rotated() ? narrow<kElement>(y) : narrow<kElement>(x);
  }

 private:
  __device__ __forceinline__ bool is_rotated() const { return lane_ < 2 * half_lanes_; }
  __device__ __forceinline__ bool is_second_half() const { return lane_ >= half_lanes_; }
  __device__ __forceinline__ const char* cosines(int64_t position) const {
    const int offset =
        p_.interleaved ? lane_ * kBytes / 2 : (is_second_half() ? lane_ - half_lanes_ : lane_) * kBytes;
    return p_.cos_sin.row(0, clamped<int64_t>(position, 0, p_.position_count - 1)) + offset;
  }

  const RotateAndCacheParams& p_;
  const int lane_, half_lanes_;
  uint4 cos_{}, sin_{};
};

// A thread has 16 bytes of each of kHeads heads, which are all queries, all keys or all values.
template <Element kElement, int kHeads>
__global__ void __launch_bounds__(kThreads)
    rotate_and_cache(const __grid_constant__ RotateAndCacheParams p, int query_runs, int key_runs) {
  const int lanes = p.head_size / kValues, lane = threadIdx.x & (lanes - 1);
  const uint32_t index = (uint64_t{blockIdx.x} * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  const int token_runs = query_runs + 2 * key_runs, run = index % token_runs;
  const bool is_live = index / token_runs < p.tokens;
  const int token = is_live ? index / token_runs : 0;
  const bool is_query = run < query_runs, is_value = run >= query_runs + key_runs;
  const int first = (run - (is_query ? 0 : query_runs) - (is_value ? key_runs : 0)) * kHeads;
  const int count = is_live ? (is_query ? p.query_heads : p.key_heads) - first : 0;
  const View& heads = is_query ? p.q : is_value ? p.v : p.k;
  const char* weight = is_value ? nullptr : is_query ? p.q_weight.data : p.k_weight.data;
  const bool is_cached = is_live && !is_query && token < p.cached_tokens;
  Rotation<kElement> rotation(p, lane);
  if (kHeads == 1 && first == 0) {
    if (weight) prefetch_to_l2(weight + lane * kBytes);
    if (is_cached) prefetch_to_l2(p.slots.at(0, 0, token));
    int64_t position;  // which may not be final yet, and is only a hint
    asm volatile("ld.relaxed.gpu.global.s64 %0, [%1];" : "=l"(position) : "l"(p.positions.at(0, 0, token)));
    rotation.prefetch_angles(position);
  }
  // The next kernel is the host's, and may count on this one having ended, so it is not let start early.
  wait_for_previous_kernel();

  char* const own = heads.row(token, first) + lane * kBytes;
  uint4 bits[kHeads];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) bits[i] = i < count ? load<uint4>(own + i * heads.row_stride) : uint4{};
  const uint4 weight_bits = weight ? load<uint4>(weight + lane * kBytes) : uint4{};
  const int64_t slot = is_cached ? load<int64_t>(p.slots.at(0, 0, token)) : -1;
  if (!is_value) rotation.load_angles(load<int64_t>(p.positions.at(0, 0, token)));

#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    float x[kValues];
    widen<kElement>(bits[i], x);
    if (p.q_weight.data) normalize<kElement>(p, weight_bits, x);
    const uint4 rotated = rotation.rotated(x);
    if (!is_value && i < count) *reinterpret_cast<uint4*>(own + i * heads.row_stride) = bits[i] = rotated;
  }

  const PagedCache& cache = p.cache;
  if (slot < 0 || slot >= cache.slots) return;
  const uint32_t block = uint32_t(slot) / cache.block_slots, place = uint32_t(slot) % cache.block_slots;
  char* const entry = cache.data + block * cache.block_stride + place * cache.slot_stride +
                      (is_value ? lanes + lane : lane) * kBytes;
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (i < count) *reinterpret_cast<uint4*>(entry + (first + i) * cache.head_stride) = bits[i];
  }
}

template <int kHeads>
LaunchShape shape_for(const RotateAndCacheParams& p) {
  const int64_t runs = ceil_div(p.query_heads, kHeads) + 2 * ceil_div(p.key_heads, kHeads);
  return {dim3(ceil_div(p.tokens * runs * (p.head_size / kValues), kThreads)), kThreads};
}

template <int kHeads>
void launch_for(const RotateAndCacheParams& p, cudaStream_t stream) {
  const auto kernel = p.q.element == Element::kBFloat16 ? rotate_and_cache<Element::kBFloat16, kHeads>
                                                        : rotate_and_cache<Element::kFloat16, kHeads>;
  launch(kernel, shape_for<kHeads>(p), stream, p, ceil_div(p.query_heads, kHeads),
         ceil_div(p.key_heads, kHeads));
}

}  // namespace

void launch_rotate_and_cache(const RotateAndCacheParams& params, cudaStream_t stream) {
  (shape_for<1>(params).is_small() ? launch_for<1> : launch_for<kManyHeads>)(params, stream);
}

}  // namespace fp8blk
