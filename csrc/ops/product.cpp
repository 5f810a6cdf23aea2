#include "ops/product.h"

#include <stdexcept>
#include <string>

#include "gemm/add_bias.h"
#include "gemm/sm90/cutlass_gemm.h"
#include "gemm/sm90/gemm.h"
#include "quantize/quantize.h"

namespace fp8blk::ops {
namespace {

constexpr int64_t kMaxCutGroup = 1 << 10;  // up to here ScaleGroups is exact for every K

std::string show(BlockSize block) {
  return "(" + std::to_string(block.rows.given()) + ", " + std::to_string(block.columns.given()) + ")";
}

void require_kernel_for(Routing routing, BlockSize block, int64_t k, Backend backend) {
  const int64_t bn = block.rows.given(), bk = block.columns.given();
  if (bk != -1 && bk % 32 != 0) {
    throw std::runtime_error("block_size is " + show(block) +
                             ", expected a bk of -1 or a multiple of 32 on CUDA, " +
                             "where the tensor cores sum 32 values at once; quantize with such a block_size");
  }
  if (bk > kMaxCutGroup && bk < k && bk * k > kMaxCutGroup * kMaxDimension) {
    throw std::runtime_error("block_size is " + show(block) +
                             ", expected bk * K of at most 2**40 on CUDA; use narrower blocks");
  }
  if (backend != Backend::kCutlass) return;
  if (routing != Routing::kDense) {
    throw std::runtime_error("backend is 'cutlass', which has only gemm and linear; use backend='auto'");
  }
  if (bk != 128 || (bn != 128 && bn != 1)) {
    throw std::runtime_error("block_size is " + show(block) +
                             ", expected (128, 128) or (1, 128) with backend 'cutlass'; use backend='auto'");
  }
}

// Choosing takes several microseconds, and a model repeats a few shapes.
const sm90::Plan& remembered_plan(const sm90::PlanRequest& request, int device) {
  struct Entry {
    int device = -1;
    sm90::PlanRequest request;
    sm90::Plan plan;
  };
  constexpr int kSlotBits = 9;
  thread_local std::vector<Entry> entries(1 << kSlotBits);
  uint64_t hash = request.can_quantize;
  for (const int value : {request.shape.m, request.shape.n, request.shape.k, request.expected_m}) {
    hash = (hash ^ hash >> 29 ^ value) * 0x9E3779B97F4A7C15;
  }
  Entry& entry = entries[hash >> (64 - kSlotBits)];
  if (entry.device != device || entry.request != request) {
    entry = {device, request, sm90::choose_plan(request, sm90::capacity_of(device))};
  }
  return entry.plan;
}

}  // namespace

Product::Product(Call& call, Routing routing, int64_t m, const Tensor& w, const Tensor& w_scales,
                 BlockSize block, Options options)
    : call_(call), options_(options) {
  require_kernel_for(routing, block, w.size(-1), options.backend);
  GemmShape& shape = params.shape;
  shape.m = dimension(m, "M"), shape.n = dimension(w.size(-2), "N"), shape.k = dimension(w.size(-1), "K");
  shape.batches = dimension(leading_count(w.sizes(), 2), "E");
  shape.block_n = block.rows.width(shape.n), shape.block_k = block.columns.width(shape.k);
  shape.routing = routing;
  expected_batches_ = shape.batches, expected_m_ = shape.m;
  if (m == 0 || w.numel() == 0) return;
  params.w = call.codes_for_tma(w);
  params.w_scales = call.scales(w_scales, shape.block_n);
}

void Product::expect(int64_t batches, int64_t rows) {
  expected_batches_ = clamped<int64_t>(batches, 1, params.shape.batches);
  expected_m_ = clamped<int64_t>(rows, 1, params.shape.m);
}

sm90::Plan Product::plan(bool can_quantize) const {
  call_.stream();  // makes the device current
  return remembered_plan({params.shape, expected_batches_, expected_m_, can_quantize,
                          options_.batch_invariant, options_.num_sms},
                         call_.device());
}

bool Product::quantizes(const View& x) const {
  return options_.backend != Backend::kCutlass && bytes_of(x.element) == 2 && x.has_aligned_rows(2) &&
         sm90::kVariants[plan(true).variant].quantizes;
}

void Product::run() {
  const GemmShape& shape = params.shape;
  if (shape.k == 0) {
    const int64_t rows = int64_t{shape.m} * (shape.routing == Routing::kMasked ? shape.batches : 1);
    View out = params.out;
    out.row_stride = int64_t{shape.n} * bytes_of(out.element);
    return launch_add_bias(rows, shape.n, {}, params.bias, out, call_.stream());
  }
  if (options_.backend == Backend::kCutlass) return run_cutlass();
  sm90::launch_gemm(params, plan(params.a.element != Element::kCode), call_.device(), call_.stream());
}

// The stock kernel takes one layout of fp32 scales and gives fp32 sums, so this path makes copies.
void Product::run_cutlass() {
  const GemmShape& shape = params.shape;
  const cudaStream_t stream = call_.stream();
  const int groups = shape.k_blocks(), scale_rows = ceil_div(shape.n, shape.block_n);
  const View a_scales = call_.temporary_scales(shape.m, groups);
  const View w_scales = call_.temporary(scale_rows, groups, Element::kFloat32, /*dense=*/true);
  const View sums = call_.temporary(shape.m, shape.n, Element::kFloat32);
  launch_convert_scales({1, shape.m, groups}, params.a_scales, a_scales, nullptr, stream);
  launch_convert_scales({1, scale_rows, groups}, params.w_scales, w_scales, nullptr, stream);

  const auto leading = [&](const View& codes) {
    return greatest<int64_t>(codes.row_stride, round_up(shape.k, 16));
  };
  const int all_sms = sm90::capacity_of(call_.device()).clusters[1];
  sm90::launch_cutlass_gemm(
      {params.a.data, params.w.data, reinterpret_cast<float*>(a_scales.data),
       reinterpret_cast<float*>(w_scales.data), reinterpret_cast<float*>(sums.data), shape.m, shape.n,
       shape.k, leading(params.a), leading(params.w), sums.row_stride / 4, shape.block_n == 1,
       options_.num_sms > 0 ? least(options_.num_sms, all_sms) : all_sms},
      stream);
  launch_add_bias(shape.m, shape.n, sums, params.bias, params.out, stream);
}

}  // namespace fp8blk::ops
