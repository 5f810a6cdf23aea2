// Turns a layout with padding among the experts' rows into the runs of GemmShape::listed_runs.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace fp8blk {

struct PaddedLayout {
  // int32. With no alignment, each row's expert; a number that names none marks padding. Otherwise each
  // expert's end row, and the next expert starts at the multiple of `alignment` from there.
  View entries;
  int alignment;
  int m, n, experts;

  int most_runs() const { return alignment == 0 ? m : experts; }
};

// Fills `runs`, which has room for most_runs(). Unless `out` is absent, also zeroes its padding rows.
void launch_list_runs(const PaddedLayout& layout, int* runs, const View& out, cudaStream_t stream);

}  // namespace fp8blk
