// A product as CUTLASS's groups: the arrays that describe them, and the copies of their scales. The host
// allocates both, and a small kernel fills them, because only the GPU knows which rows an expert has. Host
// tests run the same code.
#pragma once

#include "gemm/tile_scheduler.h"
#include "sm100/cutlass_kernel.cuh"
#include "sm100/scale_feed.h"

namespace fp8blk::sm100 {

template <Variant kVariant>
class GroupTable {
  using Config = CutlassKernel<kVariant>;
  using Mainloop = typename Config::Mainloop;
  using Kernel = typename Config::Kernel;

 public:
  static constexpr int kThreads = 256;

  GroupTable(const GemmParams& params, const Allocate& allocate)
      : shape_(params.shape),
        routes_(shape_, {1, 1, 1, 1, 1}, params.rows),
        tokens_{params.a, ScaleFeed(params.a_scales, token_matrices(), 1, Config::kSpec, allocate)},
        weights_{params.w, ScaleFeed(params.w_scales, weight_matrices(), Config::kSpec.weights_per_scale,
                                     Config::kSpec, allocate)} {
    int64_t bytes = 0;
    for_each_array([&](auto*& array) { bytes += bytes_for(array); });
    char* memory = allocate(bytes);
    for_each_array([&]<class T>(T*& array) {
      array = reinterpret_cast<T*>(memory);
      memory += bytes_for(array);
    });
  }

  typename Kernel::Arguments arguments(const GemmParams& params, const Plan& plan) const {
    const auto* count = reinterpret_cast<const int*>(shape_.listed_runs > 0 ? params.rows.data : nullptr);
    typename Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped,
                                         {{most_groups(), problems_, /*host_problem_shapes=*/nullptr}, count},
                                         operands_,
                                         {places_, params.out, params.bias}};
    arguments.hw_info.sm_count = plan.sms;
    using Order = typename Kernel::TileScheduler::RasterOrderOptions;
    arguments.scheduler.raster_order = plan.share_weights != Config::kSwapAB ? Order::AlongM : Order::AlongN;
    return arguments;
  }

  // A row of CTAs copies one group's scales.
  dim3 grid(int expected_m) const {
    constexpr int64_t kMostCtas = 4096, kLeastInRow = 8;
    const int64_t words = tokens_.scales.words_to_copy(expected_m) + weights_.scales.words_to_copy(shape_.n);
    if (words == 0) return dim3(ceil_div(most_groups(), kThreads));
    const int64_t rows = least<int64_t>(least(most_groups(), shape_.batches), kMostCtas / kLeastInRow);
    return dim3(least(ceil_div(words, kThreads), kMostCtas / rows), rows);
  }

  // The work of one thread. `load(address, element)` gives a scale's value.
  template <class Load>
  FP8BLK_HOST_DEVICE void fill(dim3 grid, uint3 cta, int thread, Load load) const {
    const int64_t first = int64_t{cta.x} * kThreads + thread, step = int64_t{grid.x} * kThreads;
    const int groups = routes_.batches();
    for (int64_t group = cta.y * step + first; group < groups; group += grid.y * step) describe(group);
    if (tokens_.scales.words_to_copy(1) + weights_.scales.words_to_copy(1) == 0) return;

    const auto copy = [&](const ScaleFeed& scales, const Span& span) {
      const int64_t words = scales.words_to_copy(span.rows);
      for (int64_t word = first; word < words; word += step) scales.copy_word(span, word, load);
    };
    // Groups may share a weight, and then write the same words. Many runs would do that too often.
    const bool by_group = most_groups() <= shape_.batches;
    for (int group = cta.y; group < groups; group += grid.y) {
      const Span tokens = tokens_of(group);
      copy(tokens_.scales, tokens);
      if (by_group && tokens.rows > 0) copy(weights_.scales, rows_of_weight(routes_.weight_of(group)));
    }
    for (int weight = cta.y; !by_group && weight < shape_.batches; weight += grid.y)
      copy(weights_.scales, rows_of_weight(weight));
  }

 private:
  struct Operand {
    View codes;
    ScaleFeed scales;
  };

  FP8BLK_HOST_DEVICE bool is_grouped() const { return shape_.routing == Routing::kGrouped; }

  FP8BLK_HOST_DEVICE int most_groups() const {
    return shape_.listed_runs > 0 ? shape_.listed_runs : shape_.batches;
  }

  ScaledMatrices token_matrices() const {
    const int batches = is_grouped() ? 1 : shape_.batches, spans = is_grouped() ? most_groups() : 1;
    return {batches, shape_.m, shape_.k, 1, shape_.block_k, spans};
  }

  ScaledMatrices weight_matrices() const {
    return {shape_.batches, shape_.n, shape_.k, shape_.block_n, shape_.block_k, 1};
  }

  FP8BLK_HOST_DEVICE Span tokens_of(int group) const {
    const auto [begin, end] = routes_.rows_of(group);
    return is_grouped() ? Span{0, begin, end - begin, group} : Span{group, begin, end - begin, 0};
  }

  FP8BLK_HOST_DEVICE Span rows_of_weight(int weight) const { return {weight, 0, shape_.n, 0}; }

  template <class F>
  void for_each_array(F f) {
    f(problems_), f(places_);
    f(operands_.ptr_A), f(operands_.dA), f(operands_.ptr_SFA), f(operands_.layout_SFA);
    f(operands_.ptr_B), f(operands_.dB), f(operands_.ptr_SFB), f(operands_.layout_SFB);
  }

  template <class T>
  int64_t bytes_for(T*) const {
    return round_up(most_groups() * sizeof(T), 16);
  }

  FP8BLK_HOST_DEVICE void describe(int group) const {
    const Span tokens = tokens_of(group), weights = rows_of_weight(routes_.weight_of(group));
    const Span &a = Config::kSwapAB ? weights : tokens, &b = Config::kSwapAB ? tokens : weights;
    const auto& to = operands_;
    problems_[group] = {a.rows, b.rows, shape_.k};
    places_[group] = {tokens.batch, tokens.row};
    describe(Config::kSwapAB ? weights_ : tokens_, a, to.ptr_A[group], to.dA[group], to.ptr_SFA[group],
             to.layout_SFA[group]);
    describe(Config::kSwapAB ? tokens_ : weights_, b, to.ptr_B[group], to.dB[group], to.ptr_SFB[group],
             to.layout_SFB[group]);
  }

  template <class Code, class Stride, class Scale, class Layout>
  FP8BLK_HOST_DEVICE void describe(const Operand& operand, const Span& span, const Code*& codes,
                                   Stride& stride, const Scale*& scales, Layout& layout) const {
    using namespace cute;
    codes = reinterpret_cast<const Code*>(operand.codes.row(span.batch, span.row));
    // A single row has no stride of its own.
    stride = {greatest<int64_t>(operand.codes.row_stride, fp8blk::round_up(shape_.k, 16)), _1{}, _0{}};
    scales = reinterpret_cast<const Scale*>(operand.scales.start_of(span));
    if constexpr (Config::kExponents) {
      const auto atoms = [&](int rows) {
        return Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(make_shape(rows, 1, shape_.k, 1));
      };
      // The strides are the same for any rows, but for the batch's: it is unused, and could overflow.
      layout = make_layout(atoms(span.rows).shape(), atoms(1).stride());
    } else {
      constexpr int kRows = size<0, 0>(Layout{}), kColumns = size<1, 0>(Layout{});
      using Scales = cutlass::detail::Sm100BlockwiseScaleConfig<kRows, kRows, kColumns>;
      const auto whole_tiles = make_shape(span.rows, 1, fp8blk::round_up(shape_.k, kBlockK), 1);
      const View& from = operand.scales.target();
      layout = make_layout(
          Scales::tile_atom_to_shape_SFA(whole_tiles).shape(),
          make_stride(make_stride(_0{}, from.row_stride / 4), make_stride(_0{}, from.column_stride / 4), 0));
    }
  }

  GemmShape shape_;
  TileScheduler routes_;  // only for its clamped rows; CUTLASS schedules the tiles
  Operand tokens_, weights_;
  Problem* problems_;
  Place* places_;
  typename Mainloop::Arguments operands_;
};

}  // namespace fp8blk::sm100
