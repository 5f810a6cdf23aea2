// The ops around the products of a backward pass. Each reads: check, allocate, return early if empty, launch.
#include <cmath>

#include "moe/moe.h"
#include "ops/aligned_rows.h"
#include "ops/boxing.h"
#include "ops/quantized.h"
#include "training/training.h"

namespace fp8blk::ops {
namespace {

using std::string_view;
using training::kTile;
using OptionalTensor = std::optional<Tensor>;

ScaleFormat parse_unpacked_format(string_view name) {
  const ScaleFormat format = parse_scale_format(name);
  require(format != ScaleFormat::kUe8m0);
  return format;
}

struct CodeTensors {
  Tensor codes, scales;

  static CodeTensors by_rows(Call& call, int64_t rows, int64_t columns) {
    return {call.empty(std::array{rows, columns}, Element::kE4M3),
            empty_scales(call, {rows, ceil_div(columns, kTile)}, ScaleFormat::kFloat32, "tma")};
  }

  static CodeTensors by_columns(Call& call, int64_t blocks, int64_t columns) {
    return {call.empty(std::array<int64_t, 3>{blocks, columns, kTile}, Element::kE4M3),
            call.empty(std::array{blocks, columns}, Element::kFloat32)};
  }

  static CodeTensors in_blocks(Call& call, const Tensor& w, int64_t rows, int64_t columns) {
    const auto empty = [&](int64_t rows, int64_t columns, Element element) {
      return call.empty(w.dim() == 3 ? Shape{w.size(0), rows, columns} : Shape{rows, columns}, element);
    };
    return {empty(rows, columns, Element::kE4M3),
            empty(ceil_div(rows, kTile), ceil_div(columns, kTile), Element::kFloat32)};
  }

  training::Codes views() const {
    return codes.numel() > 0 ? training::Codes{*codes.view(), *scales.view()} : training::Codes{};
  }
};

training::TokenBlocks token_blocks(Call& call, int64_t row_count, const Tensor* offsets) {
  const int rows = dimension(row_count, "the number of rows");
  if (offsets == nullptr) return {rows, greatest(ceil_div(rows, kTile), 2)};
  require(offsets->dtype().is(Element::kInt32) && offsets->dim() == 1);
  const int experts = dimension(offsets->size(0), "E");
  return {rows, rows / kTile + experts, experts, call.view(*offsets)};
}

std::array<Tensor, 4> _quantize_both(Call& call, const Tensor& x, const OptionalTensor& index,
                                     const OptionalTensor& offsets, bool by_rows, bool by_columns,
                                     string_view format_name) {
  require(x.dtype().is_float() && x.dim() == 2);
  require(!index || (index->dtype().is(Element::kInt64) && index->dim() == 1));
  const ScaleFormat format = parse_unpacked_format(format_name);
  const auto tokens = token_blocks(call, index ? index->size(0) : x.size(0), offsets ? &*offsets : nullptr);
  const int columns = dimension(x.size(1), "the number of columns");
  auto rows = CodeTensors::by_rows(call, by_rows ? tokens.rows : 0, columns);
  auto blocks = CodeTensors::by_columns(call, by_columns ? tokens.blocks : 0, columns);
  if (x.numel() > 0 && tokens.rows > 0 && tokens.blocks > 0) {
    training::launch_quantize_both(
        {tokens, columns, call.view(x), call.view(index), dimension(x.size(0), "the number of rows"),
         rows.views(), blocks.views(), format},
        call.stream());
  } else if (blocks.codes.numel() > 0) {
    blocks.codes.zero(), blocks.scales.zero();
  }
  return {std::move(rows.codes), std::move(rows.scales), std::move(blocks.codes), std::move(blocks.scales)};
}

void transpose(Call& call, const Tensor& w, const training::Codes& plain, const training::Codes& transposed,
               ScaleFormat format) {
  if (w.numel() == 0) return;
  training::launch_transpose_weight({dimension(leading_count(w.sizes(), 2), "E"), dimension(w.size(-2), "N"),
                                     dimension(w.size(-1), "K"), call.view(w), plain, transposed, format},
                                    call.stream());
}

std::array<Tensor, 4> _quantize_weight_both(Call& call, const Tensor& w, bool makes_plain,
                                            string_view format_name) {
  require(w.dtype().is_float() && (w.dim() == 2 || w.dim() == 3));
  const ScaleFormat format = parse_unpacked_format(format_name);
  auto plain = CodeTensors::in_blocks(call, w, makes_plain ? w.size(-2) : 0, w.size(-1));
  auto transposed = CodeTensors::in_blocks(call, w, w.size(-1), w.size(-2));
  transpose(call, w, plain.views(), transposed.views(), format);
  return {std::move(plain.codes), std::move(plain.scales), std::move(transposed.codes),
          std::move(transposed.scales)};
}

Tensor _transpose_codes(Call& call, const Tensor& q) {
  require(q.dtype().is(Element::kE4M3) && (q.dim() == 2 || q.dim() == 3));
  Shape shape = with_last(q.sizes(), q.size(-2));
  shape[q.dim() - 2] = q.size(-1);
  Tensor out = call.empty(shape, Element::kE4M3);
  transpose(call, q, {}, {call.view(out)}, ScaleFormat::kFloat32);
  return out;
}

std::array<Tensor, 7> _swiglu_gradient(Call& call, const Tensor& h, const Tensor& grad, const Tensor& factors,
                                       const Tensor& offsets, std::optional<double> limit, double alpha,
                                       double beta, bool by_columns, string_view format_name) {
  require(grad.dtype().is_float() && bytes_of(grad.element()) == 2);
  require(grad.dim() == 2 && grad.size(1) % kTile == 0);
  require(h.dtype().is(grad.element()) && factors.dtype().is(Element::kFloat32));
  require_shape(h, std::array{grad.size(0), 2 * grad.size(1)});
  require_shape(factors, grad.sizes().first(1));
  const ScaleFormat format = parse_unpacked_format(format_name);
  const auto tokens = token_blocks(call, h.size(0), &offsets);
  const int inner = dimension(h.size(1), "2 I") / 2, blocks = by_columns ? tokens.blocks : 0;
  auto h_rows = CodeTensors::by_rows(call, tokens.rows, 2 * inner);
  auto h_columns = CodeTensors::by_columns(call, blocks, 2 * inner);
  auto a_columns = CodeTensors::by_columns(call, blocks, inner);
  Tensor dots = call.empty(std::array<int64_t, 2>{inner / kTile, tokens.rows}, Element::kFloat32);
  if (h.numel() > 0 && tokens.experts > 0) {
    const cudaStream_t stream = call.stream();
    const AlignedRows inputs(call, h), gradients(call, grad);
    training::launch_swiglu_gradient(
        {tokens, inner, inputs.view, gradients.view, call.view(factors), float(limit.value_or(INFINITY)),
         float(alpha), float(beta), h_rows.views(), h_columns.views(), a_columns.views(), call.view(dots),
         format},
        stream);
  }
  return {std::move(h_rows.codes),
          std::move(h_rows.scales),
          std::move(h_columns.codes),
          std::move(h_columns.scales),
          std::move(a_columns.codes),
          std::move(a_columns.scales),
          std::move(dots)};
}

Tensor _sum_slots(Call& call, const Tensor& rows, const Tensor& places) {
  require(rows.dtype().is_float() && rows.dim() == 2 && places.dtype().is(Element::kInt32) &&
          places.dim() == 2);
  Tensor out = call.empty(std::array{places.size(0), rows.size(1)}, rows.element());
  if (out.numel() == 0) return out;
  if (places.numel() == 0) return out.zero(), std::move(out);
  const int top_k = places.size(1), tokens = dimension(places.numel(), "T * top_k") / top_k;
  const View list = call.view(places);
  if (list.column_stride != 4 || (tokens > 1 && list.row_stride != 4 * top_k))
    throw Unsupported("places is not contiguous; pass places.contiguous()");
  const cudaStream_t stream = call.stream();
  const AlignedRows products(call, rows);
  Slots slots{};
  slots.tokens = tokens, slots.top_k = top_k, slots.rows = reinterpret_cast<int*>(list.data);
  CombineParams sum{};
  sum.products = products.view, sum.out = call.view(out), sum.columns = dimension(rows.size(1), "H");
  sum.factor = 1, sum.sum = true, sum.product_rows = dimension(rows.size(0), "the number of rows");
  launch_combine_slots(slots, sum, stream);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, _quantize_both);
  FP8BLK_IMPLEMENT(library, _quantize_weight_both);
  FP8BLK_IMPLEMENT(library, _transpose_codes);
  FP8BLK_IMPLEMENT(library, _swiglu_gradient);
  FP8BLK_IMPLEMENT(library, _sum_slots);
}

}  // namespace fp8blk::ops
