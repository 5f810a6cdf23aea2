#pragma once

#include "ops/call.h"

namespace fp8blk::ops {

// A view of a matrix or a stack, or of a copy if its rows are not dense, overlap or do not start on 16 bytes.
struct AlignedRows {
  std::optional<Tensor> copy;
  View view;

  AlignedRows(Call& call, const Tensor& tensor, bool is_read = true) : view(*tensor.view()) {
    const int bytes = bytes_of(tensor.element());
    const int64_t row_bytes = tensor.size(-1) * bytes;
    const bool rows_overlap = tensor.size(-2) > 1 && view.row_stride < row_bytes,
               batches_overlap = tensor.dim() > 2 && tensor.size(0) > 1 && view.batch_stride < row_bytes;
    if (view.has_aligned_rows(bytes) && !rows_overlap && !batches_overlap) return;
    copy = Tensor::empty_strided(tensor.sizes(), dense_strides(tensor.sizes(), 16 / bytes), tensor.dtype(),
                                 call.device());
    if (is_read) copy->copy_from(tensor);
    view = *copy->view();
  }
};

}  // namespace fp8blk::ops
