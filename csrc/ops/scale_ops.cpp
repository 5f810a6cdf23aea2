// The ops that read scales: dequantizing, packing and unpacking.
#include "common/cuda_error.h"
#include "ops/block_shape.h"
#include "ops/boxing.h"
#include "ops/weight_format.h"

namespace fp8blk::ops {
namespace {

Tensor dequantize_blocks(Call& call, const Tensor& q, const Tensor& scales, BlockSize block, DType dtype) {
  require(dtype.is_float());
  if (q.numel() > 0) dimension(q.size(-1), "K");
  Tensor out = call.empty(q.sizes(), *dtype.element());
  if (out.numel() == 0) return out;
  const BlockShape shape = shape_of_blocks(q.sizes(), block);
  launch_dequantize(shape, call.view(q), call.scales(scales, shape.block_rows), call.view(out),
                    call.stream());
  return out;
}

Tensor dequantize(Call& call, const Tensor& q, const Tensor& scales, BlockSide group, DType dtype) {
  require(q.dtype().is(Element::kE4M3) && q.dim() >= 1);
  require_activation_scales(scales, q, group);
  return dequantize_blocks(call, q, scales, {BlockSide(1), group}, dtype);
}

Tensor dequantize_weight(Call& call, const Tensor& q, const Tensor& scales, BlockSize block, DType dtype) {
  require(q.dim() == 2 || q.dim() == 3);
  require_weight_scales(scales, q, block);
  if (format_of(q).element != Element::kE4M3)
    throw Unsupported("the native kernel takes only FP8 codes; use backend='auto'");
  return dequantize_blocks(call, q, scales, block, dtype);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(stream, &status), "asking whether a graph is being captured");
  return status != cudaStreamCaptureStatusNone;
}

// The one op that waits for the GPU: a scale must not be rounded behind the caller's back.
Tensor pack_ue8m0(Call& call, const Tensor& scales) {
  require((scales.dtype().is_float() || scales.dtype().is(Element::kExponent)) && scales.dim() >= 1);
  Tensor packed = call.empty(with_last(scales.sizes(), ceil_div(scales.size(-1), 4)), Element::kInt32);
  if (packed.numel() == 0) return packed;
  const cudaStream_t stream = call.stream();
  int* flag = nullptr;
  if (scales.dtype().is_float() && !is_capturing(stream)) {
    flag = reinterpret_cast<int*>(call.temporary(1, 1, Element::kInt32).data);
    check_cuda(cudaMemsetAsync(flag, 0, sizeof(int), stream), "checking the scales");
  }
  launch_convert_scales(shape_of_matrices(scales.sizes(), scales.size(-1)), call.scales(scales),
                        call.scales(packed), flag, stream);
  if (flag != nullptr) {
    int inexact = 0;
    check_cuda(cudaMemcpyAsync(&inexact, flag, sizeof(int), cudaMemcpyDeviceToHost, stream),
               "checking the scales");
    check_cuda(cudaStreamSynchronize(stream), "checking the scales");
    require(!inexact);
  }
  return packed;
}

Tensor unpack_ue8m0(Call& call, const Tensor& packed, int64_t groups) {
  require(packed.dtype().is(Element::kInt32) && packed.dim() >= 1);
  require(groups >= 0 && packed.size(-1) == BlockSide(4).count(groups));
  Tensor scales = call.empty(with_last(packed.sizes(), groups), Element::kFloat32);
  if (scales.numel() == 0) return scales;
  launch_convert_scales(shape_of_matrices(packed.sizes(), groups), call.scales(packed), call.scales(scales),
                        nullptr, call.stream());
  return scales;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, dequantize);
  FP8BLK_IMPLEMENT(library, dequantize_weight);
  FP8BLK_IMPLEMENT(library, pack_ue8m0);
  FP8BLK_IMPLEMENT(library, unpack_ue8m0);
}

}  // namespace fp8blk::ops
