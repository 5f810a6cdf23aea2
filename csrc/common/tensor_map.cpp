#include "common/tensor_map.h"

#include "common/cuda_error.h"
#include "common/tensor_map_fix.h"

namespace fp8blk {
namespace {

// Through the runtime, so that the library loads on machines without a driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
             "looking for the driver's TMA support");
  if (function == nullptr) throw std::runtime_error("the CUDA driver has no TMA support; update it");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

void encode_tensor_map(CUtensorMap& map, const View& view, const TensorMapSpec& spec) {
  static const auto encode = find_encoder();
  const int element_bytes = spec.type == CU_TENSOR_MAP_DATA_TYPE_UINT8    ? 1
                            : spec.type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2
                                                                          : 4;
  const int64_t row_bytes = spec.columns * element_bytes;
  // A dimension of one has no stride of its own.
  const int64_t row_stride = spec.rows > 1 ? view.row_stride : round_up(row_bytes, 16);
  const int64_t batch_stride = spec.batches > 1 ? view.batch_stride : row_stride * spec.rows;
  const cuuint64_t sizes[] = {cuuint64_t(spec.columns), cuuint64_t(spec.rows), cuuint64_t(spec.batches)};
  const cuuint64_t strides[] = {cuuint64_t(row_stride), cuuint64_t(batch_stride)};
  const cuuint32_t box[] = {cuuint32_t(spec.box_columns), cuuint32_t(spec.box_rows), 1}, steps[] = {1, 1, 1};
  const CUresult status =
      encode(&map, spec.type, 3, view.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             spec.swizzle, spec.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("the CUDA driver refused a TMA descriptor, with error " +
                             std::to_string(status));
  }
  fix_small_tensor_map(map, (spec.batches - 1) * batch_stride + (spec.rows - 1) * row_stride + row_bytes);
}

}  // namespace fp8blk
