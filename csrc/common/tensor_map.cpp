#include "common/tensor_map.h"

#include "common/driver.h"
#include "common/tensor_map_fix.h"

namespace fp8blk {

void encode_tensor_map(CUtensorMap& map, const View& view, const TensorMapSpec& spec) {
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
  const CUresult status = FP8BLK_DRIVER(cuTensorMapEncodeTiled)(
      &map, spec.type, 3, view.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, spec.swizzle,
      spec.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check_driver(status, "making a TMA descriptor");
  fix_small_tensor_map(map, (spec.batches - 1) * batch_stride + (spec.rows - 1) * row_stride + row_bytes);
}

}  // namespace fp8blk
