// The weight gradient, of one matrix or of each expert's.
#include "gemm/params.h"
#include "ops/aligned_rows.h"
#include "ops/boxing.h"
#include "sm90/weight_gradient/schedule.h"

namespace fp8blk::ops {
namespace {

namespace kernel = sm90::weight_gradient;
using OptionalTensor = std::optional<Tensor>;

struct GradientOperands {
  const Tensor &a, &a_scales, &b, &b_scales;
  const OptionalTensor& offsets;
  bool spaced;
  Options options;

  Shape checked_result_shape(const Call& call) const {
    for (const auto& [codes, scales] : {std::pair{&a, &a_scales}, {&b, &b_scales}}) {
      require(codes->dtype().is(Element::kE4M3) && codes->dim() == 3 &&
              scales->dtype().is(Element::kFloat32));
      require_shape(*codes, std::array<int64_t, 3>{a.size(0), codes->size(1), kBlockK});
      require_shape(*scales, codes->sizes().first(2));
    }
    require(!offsets || (offsets->dtype().is(Element::kInt32) && offsets->dim() == 1));
    if (call.architecture() != 90)
      throw Unsupported("the weight gradient has a native kernel only on sm90; use backend='auto'");
    return offsets ? Shape{offsets->size(0), a.size(1), b.size(1)} : Shape{a.size(1), b.size(1)};
  }

  void run(Call& call, Tensor& out, bool adds) const {
    if (out.numel() == 0) return;
    if (a.numel() == 0) return adds ? void() : out.zero();
    const cudaStream_t stream = call.stream();
    const AlignedRows row_scales(call, a_scales), column_scales(call, b_scales), result(call, out, adds);
    kernel::Params params{dimension(a.size(1), "N"),
                          dimension(b.size(1), "K"),
                          dimension(a.size(0), "the number of blocks"),
                          dimension(leading_count(out.sizes(), 2), "E"),
                          call.codes_for_tma(a),
                          call.codes_for_tma(b),
                          row_scales.view,
                          column_scales.view,
                          result.view,
                          call.view(offsets),
                          spaced,
                          adds};
    const kernel::Schedule schedule(params, call.sms(options), call.capacity().clusters[2],
                                    !options.batch_invariant);
    if (const int tiles = schedule.partial_tiles(); tiles > 0)
      params.partial_sums = call.temporary_batch(tiles, kernel::kRows, kernel::kColumns, Element::kFloat32);
    kernel::launch_product(params, schedule, stream);
    if (result.copy) out.copy_from(*result.copy);
  }
};

Tensor _weight_gradient(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& b,
                        const Tensor& b_scales, const OptionalTensor& offsets, bool spaced, DType out_dtype,
                        Options options) {
  require(out_dtype.is_float());
  const GradientOperands operands{a, a_scales, b, b_scales, offsets, spaced, options};
  Tensor out = call.empty(operands.checked_result_shape(call), *out_dtype.element());
  operands.run(call, out, /*adds=*/false);
  return out;
}

void _add_weight_gradient(Call& call, Tensor& out, const Tensor& a, const Tensor& a_scales, const Tensor& b,
                          const Tensor& b_scales, const OptionalTensor& offsets, bool spaced,
                          Options options) {
  require(out.dtype().is(Element::kFloat32));
  const GradientOperands operands{a, a_scales, b, b_scales, offsets, spaced, options};
  require_shape(out, operands.checked_result_shape(call));
  operands.run(call, out, /*adds=*/true);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, _weight_gradient);
  FP8BLK_IMPLEMENT(library, _add_weight_gradient);
}

}  // namespace fp8blk::ops
