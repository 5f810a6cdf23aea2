#include "common/tensor_map.h"

#include "common/driver.h"
#include "common/tensor_map_fix.h"

namespace fp8blk {
namespace {

int bytes_of(CUtensorMapDataType type) {
  return type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4;
}

}  // namespace

void encode_tensor_map(CUtensorMap& map, void* data, CUtensorMapDataType type,
                       std::initializer_list<TensorMapAxis> axes, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion) {
  constexpr int kMostAxes = 5;
  cuuint64_t sizes[kMostAxes], strides[kMostAxes];
  cuuint32_t box[kMostAxes], steps[kMostAxes], rank = 0;
  size_t span = bytes_of(type);
  for (const TensorMapAxis& axis : axes) {
    sizes[rank] = axis.size, strides[rank] = axis.stride, box[rank] = axis.box, steps[rank++] = 1;
    span += (axis.size - 1) * axis.stride;
  }
  const CUresult status = FP8BLK_DRIVER(cuTensorMapEncodeTiled)(
      &map, type, rank, data, sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
      promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check_driver(status, "making a TMA descriptor");
  fix_small_tensor_map(map, span);
}

void encode_tensor_map(CUtensorMap& map, const View& view, const TensorMapSpec& spec) {
  const int element_bytes = bytes_of(spec.type);
  // A dimension of one has no stride of its own.
  const int64_t row_stride = spec.rows > 1 ? view.row_stride : round_up(spec.columns * element_bytes, 16);
  const int64_t batch_stride = spec.batches > 1 ? view.batch_stride : row_stride * spec.rows;
  encode_tensor_map(map, view.data, spec.type,
                    {{spec.columns, element_bytes, spec.box_columns},
                     {spec.rows, row_stride, spec.box_rows},
                     {spec.batches, batch_stride, 1}},
                    spec.swizzle, spec.promotion);
}

}  // namespace fp8blk
