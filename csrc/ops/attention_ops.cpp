// `_rotate_and_cache`, which the vLLM plugin puts between the QKV projection and attention.
#include "attention/rotate_and_cache.h"
#include "ops/boxing.h"

namespace fp8blk::ops {
namespace {

using OptionalTensor = std::optional<Tensor>;

// The kernel works in place, so a copy would not do.
View aligned_rows(const Tensor& tensor) {
  const std::optional<View> view = tensor.view();
  if (!view || !view->has_aligned_rows(2)) throw Unsupported("a head does not lie whole on 16 bytes");
  return *view;
}

PagedCache paged_cache(const Tensor& cache) {
  const PagedCache paged{cache.data(),
                         2 * cache.stride(0),
                         2 * cache.stride(1),
                         2 * cache.stride(2),
                         dimension(cache.size(2), "the size of a block"),
                         dimension(cache.size(0) * cache.size(2), "the number of slots")};
  const uintptr_t starts =
      reinterpret_cast<uintptr_t>(paged.data) | paged.block_stride | paged.head_stride | paged.slot_stride;
  if (cache.stride(3) != 1 || starts % 16 != 0) throw Unsupported("a slot does not lie whole on 16 bytes");
  return paged;
}

void _rotate_and_cache(Call& call, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& positions,
                       const Tensor& cos_sin, bool interleaved, const OptionalTensor& q_weight,
                       const OptionalTensor& k_weight, double norm_eps, const OptionalTensor& cache,
                       const OptionalTensor& slots) {
  require(q.dtype().is_float() && q.dim() == 3 && k.dim() == 3 && cos_sin.dim() == 2);
  const int64_t tokens = q.size(0), head_size = q.size(2), rotary_size = cos_sin.size(1);
  const auto require_like_q = [&](const Tensor& tensor, std::initializer_list<int64_t> shape) {
    require(tensor.dtype().is(q.element()));
    require_shape(tensor, Sizes(shape.begin(), shape.size()));
  };
  require_like_q(k, {tokens, k.size(1), head_size});
  require_like_q(v, {tokens, k.size(1), head_size});
  require(cos_sin.dtype().is(q.element()) && cos_sin.size(0) > 0);
  require(rotary_size % 2 == 0 && rotary_size <= head_size);
  require(positions.dtype().is(Element::kInt64) && positions.dim() == 1 && positions.size(0) == tokens);
  require(q_weight.has_value() == k_weight.has_value() && cache.has_value() == slots.has_value());
  if (q_weight) require_like_q(*q_weight, {head_size}), require_like_q(*k_weight, {head_size});
  if (cache) {
    require(cache->dim() == 4 && slots->dtype().is(Element::kInt64) && slots->dim() == 1);
    require_like_q(*cache, {cache->size(0), k.size(1), cache->size(2), 2 * head_size});
    require(slots->size(0) <= tokens);
  }
  const float eps = parse_epsilon(norm_eps);
  if (q.element() == Element::kFloat32 || (head_size != 64 && head_size != 128 && head_size != 256) ||
      rotary_size % (2 * kHeadValuesPerThread) != 0)
    throw Unsupported("the kernel takes 16-bit heads of 64, 128 or 256 values, and rotates 16 at a time");
  dimension(tokens * (q.size(1) + 2 * k.size(1)), "the number of heads in all tokens");
  if (q.numel() + k.numel() == 0) return;

  launch_rotate_and_cache({.tokens = int(tokens),
                           .query_heads = int(q.size(1)),
                           .key_heads = int(k.size(1)),
                           .head_size = int(head_size),
                           .q = aligned_rows(q),
                           .k = aligned_rows(k),
                           .v = aligned_rows(v),
                           .positions = call.view(positions),
                           .cos_sin = aligned_rows(cos_sin),
                           .position_count = cos_sin.size(0),
                           .rotary_size = int(rotary_size),
                           .interleaved = interleaved,
                           .q_weight = q_weight ? aligned_rows(*q_weight) : View{},
                           .k_weight = k_weight ? aligned_rows(*k_weight) : View{},
                           .norm_eps = eps,
                           .cache = cache ? paged_cache(*cache) : PagedCache{},
                           .slots = call.view(slots),
                           .cached_tokens = slots ? int(slots->size(0)) : 0},
                          call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) { FP8BLK_IMPLEMENT(library, _rotate_and_cache); }

}  // namespace fp8blk::ops
