// Holds no kernel. It needs nvcc only because CUTLASS's kernel types do.
#include "bindings/sm100_rehearsal.h"

#ifndef __CUDA_ARCH__

#include <cmath>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "sm100/group_table.cuh"

namespace fp8blk::sm100 {
namespace {

using namespace cute;

template <class T>
float value_at(const char* address) {
  return float(*reinterpret_cast<const T*>(address));
}

float load_on_host(const char* address, Element element) {
  if (element == Element::kFloat32) return value_at<float>(address);
  if (element == Element::kBFloat16) return value_at<cutlass::bfloat16_t>(address);
  if (element == Element::kFloat16) return value_at<cutlass::half_t>(address);
  return value_at<cutlass::float_ue8m0_t>(address);
}

void require_tma(const void* address, int64_t row_stride, int64_t row_bytes) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0 || row_stride % 16 != 0 || row_stride < row_bytes)
    throw std::runtime_error("TMA cannot address this operand");
}

// An operand's values in whole K tiles. As in the kernel, TMA gives zeros past K, and a scale outside its
// layout is not loaded and could be anything.
template <class Code, class Stride, class Scale, class Layout>
std::vector<double> values_of(int rows, int k, const Code* codes, Stride stride, const Scale* scales,
                              Layout layout) {
  require_tma(codes, get<0>(stride), k);
  if (sizeof(Scale) == 1) require_tma(scales, 0, 0);
  const auto matrix = make_tensor(codes, make_shape(rows, k, 1), stride);
  std::vector<double> values;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < fp8blk::round_up(k, kBlockK); ++column) {
      const bool loaded = row < size<0>(layout) && column < size<1>(layout);
      const double scale = loaded ? float(scales[layout(row, column, 0)]) : NAN;
      values.push_back(scale * (column < k ? float(matrix(row, column, 0)) : 0));
    }
  }
  return values;
}

template <class Layout, class Stock>
bool agree(Layout layout, Stock stock, int rows, int k) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < k; column += 32)
      if (layout(row, column, 0) != stock(row, column, 0)) return false;
  }
  return true;
}

template <Variant kVariant>
Rehearsal rehearse_variant(const GemmParams& params, const Plan& plan, int expected_m,
                           const Allocate& allocate) {
  using Config = CutlassKernel<kVariant>;
  using Kernel = typename Config::Kernel;
  using Stock = std::conditional_t<
      Config::kExponents, cutlass::detail::Sm1xxBlockScaledConfig<32>,
      cutlass::detail::Sm100BlockwiseScaleConfig<Config::kRowsPerScaleA, Config::kRowsPerScaleB,
                                                 Config::kKPerScale, UMMA::Major::K, UMMA::Major::K>>;

  const GroupTable<kVariant> table(params, allocate);
  auto arguments = table.arguments(params, plan);
  const dim3 grid = table.grid(expected_m);
  for (unsigned cta = 0; cta < grid.x * grid.y; ++cta) {
    for (int thread = 0; thread < table.kThreads; ++thread)
      table.fill(grid, {cta % grid.x, cta / grid.x, 0}, thread, load_on_host);
  }

  typename Kernel::Params kernel_params{.problem_shape = arguments.problem_shape,
                                        .hw_info = arguments.hw_info};
  kernel_params.scheduler = Kernel::TileScheduler::to_underlying_arguments(
      arguments.problem_shape, typename Kernel::TileShape{}, typename Kernel::AtomThrShapeMNK{},
      typename Kernel::ClusterShape{}, arguments.hw_info, arguments.scheduler);
  const dim3 ctas = Kernel::get_grid_shape(kernel_params);

  Problems& problems = arguments.problem_shape;
  if (problems.count != nullptr) problems.num_groups = clamped(*problems.count, 0, problems.num_groups);
  problems.host_problem_shapes = problems.problem_shapes;
  Rehearsal result{Kernel::can_implement(arguments), true, {int(ctas.x), int(ctas.y), int(ctas.z)}};

  const auto& in = arguments.mainloop;
  const auto& [places, out, bias] = arguments.epilogue;
  for (int group = 0; group < problems.groups(); ++group) {
    const Problem problem = problems.get_problem_shape(group);
    const int m = get<0>(problem), n = get<1>(problem), k = get<2>(problem),
              depth = fp8blk::round_up(k, kBlockK);
    if (m == 0 || n == 0) continue;
    result.layouts_are_stock &= agree(in.layout_SFA[group], Stock::tile_atom_to_shape_SFA(problem), m, k) &&
                                agree(in.layout_SFB[group], Stock::tile_atom_to_shape_SFB(problem), n, k);
    const auto a = values_of(m, k, in.ptr_A[group], in.dA[group], in.ptr_SFA[group], in.layout_SFA[group]);
    const auto b = values_of(n, k, in.ptr_B[group], in.dB[group], in.ptr_SFB[group], in.layout_SFB[group]);
    const Place place = places[group];
    for (int i = 0; i < m; ++i) {
      for (int j = 0; j < n; ++j) {
        const int token = Config::kSwapAB ? j : i, weight = Config::kSwapAB ? i : j;
        double sum = bias.data != nullptr ? load_on_host(bias.at(place.batch, 0, weight), bias.element) : 0;
        sum = std::inner_product(&a[i * depth], &a[i * depth] + depth, &b[j * depth], sum);
        *reinterpret_cast<float*>(out.at(place.batch, place.row + token, weight)) = sum;
      }
    }
  }
  return result;
}

}  // namespace

Rehearsal rehearse(const GemmParams& params, const Plan& plan, int expected_m, const Allocate& allocate) {
  return with_variant(plan.variant, [&]<Variant kVariant>() {
    return rehearse_variant<kVariant>(params, plan, expected_m, allocate);
  });
}

}  // namespace fp8blk::sm100

#endif
