// One block-scaled product, out = a @ w.T + bias, or a batch of them.
#pragma once

#include "common/view.h"
#include "quantize/activation.h"

namespace fp8blk {

constexpr int kBlockK = 128;  // values of K in a pipeline stage
constexpr float kDefaultEps = 1e-10f;

// Which rows of `a` meet which weight.
enum class Routing : uint8_t {
  kDense,    // all m rows of batch b meet weight b
  kMasked,   // the first rows[b] rows of batch b meet weight b
  kGrouped,  // `a` and `out` are one matrix, whose rows from rows[b - 1] to rows[b] meet weight b
};

struct GemmShape {
  int m = 0, n = 0, k = 0;
  int batches = 1;
  int block_n = 128, block_k = 128;  // never -1: a whole dimension is a block at least as large
  // A block_k that cuts K is a multiple of 32.
  Routing routing = Routing::kDense;
  // Unless 0, a grouped product's `rows` holds a count of at most this many runs, and then the first row,
  // end row and weight of each. Runs do not overlap.
  int listed_runs = 0;
  bool swiglu = false;  // the weight is gate and then up, and `out` takes the codes of their activation
  bool repeats_scales = false;  // all of a weight row's groups have one scale, as after `prepare_weight`

  FP8BLK_HOST_DEVICE int k_blocks() const { return ceil_div(k, kBlockK); }
  // Whether each weight row has one scale, which then multiplies its finished sums.
  FP8BLK_HOST_DEVICE bool scales_columns() const {
    return (block_k >= k || repeats_scales) && k > kBlockK && block_n < n && block_n % 128 != 0;
  }
  bool operator==(const GemmShape&) const = default;
};

// The rest of a SwiGLU product, which is grouped or has one weight.
struct SwigluParams {
  View scales;                                 // of `out`, fp32
  const float* row_factors = nullptr;          // optional: multiply gate and up first
  Element rounded_to = Element::kBFloat16;     // or fp16: what gate and up are rounded to before that
  ScaleFormat format = ScaleFormat::kFloat32;  // or kPowerOfTwo
  View bias;                                   // optional, a row for each weight: added after the factors
  Activation activation;                       // a gated one

  FP8BLK_HOST_DEVICE bool is_plain() const {
    return rounded_to == Element::kBFloat16 && row_factors == nullptr && bias.data == nullptr &&
           activation.is_plain_swiglu();
  }
};

struct GemmParams {
  GemmShape shape;
  View a;  // aligned rows of codes; or of bf16 or fp16, which the kernel then quantizes
  // Like w_scales, has row and column strides under 2^32. When the kernel quantizes there is none, or for a
  // paired variant one static scale.
  View a_scales;
  View w;                                            // aligned rows of codes
  View w_scales;                                     // a row for each block of weight rows
  View bias;                                         // optional
  View out;                                          // dense rows, aligned as far as n allows
  View rows;                                         // int32, unless routing is dense
  ScaleFormat scale_format = ScaleFormat::kFloat32;  // for when the kernel quantizes
  SwigluParams swiglu;
  bool rows_are_settled = false;    // final before this kernel can start, so it may read them before its wait
  uint32_t* token_flags = nullptr;  // when `a` is made while the kernel runs (token_stream.h)
};

// Whether TMA can load the unquantized tokens of one batch: 16 bits wide, in aligned rows that do not
// overlap.
inline bool has_loadable_tokens(const View& x, const GemmShape& shape) {
  return bytes_of(x.element) == 2 && x.has_aligned_rows(2) &&
         (shape.m == 1 || x.row_stride >= 2 * int64_t{shape.k});
}

}  // namespace fp8blk
