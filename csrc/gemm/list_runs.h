// Turns layouts with padding among the experts' rows into the runs of GemmShape::listed_runs.
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/params.h"

namespace fp8blk {

// `ids` is each row's expert, in int32; a number that names none marks padding. `runs` has room for m runs.
// The padding rows of `out` become zero.
void launch_list_runs_of_ids(const GemmShape& shape, const View& ids, int* runs, const View& out,
                             cudaStream_t stream);

// `ends` is each expert's end row, in int32, and the next starts at the multiple of `alignment` from there.
// `runs` has room for a run an expert. Unless `out` is absent, its rows between the experts become zero.
void launch_list_runs_of_ends(const GemmShape& shape, const View& ends, int alignment, int* runs,
                              const View& out, cudaStream_t stream);

}  // namespace fp8blk
