// Adds the bias to a tile's sums and stores them, straight from registers. CUTLASS's own epilogues fix the
// types and the alignment at compile time, which would multiply the kernels by three or more.
#pragma once

#include <cute/tensor.hpp>
//
#include <cutlass/epilogue/collective/detail.hpp>

#include "common/elements.cuh"

namespace fp8blk::sm100 {

// Where a group's results begin in `out`. The batch also selects the bias.
struct Place {
  int batch, row;
};

// A CTA's tile is 128 lanes of tensor memory by kLength columns, and each of 128 threads takes a lane: a
// token's sums, or if kSwapAB a weight row's.
template <int kLength, bool kSwapAB>
class LaneStore {
 public:
  // What CUTLASS's kernels ask of an epilogue. They only pass the element types and strides on.
  using EpilogueTile = cute::Shape<cute::_128, cute::_32>;
  using CopyOpT2R = cute::SM100_TMEM_LOAD_32dp32b32x;
  using ElementC = void;
  using ElementD = float;
  using InternalStrideC = cute::Stride<int64_t, cute::_1, cute::_0>;
  using InternalStrideD = InternalStrideC;
  using StrideC = InternalStrideC*;
  using StrideD = InternalStrideD*;
  static constexpr int ThreadCount = 128;
  static constexpr uint32_t TmaTransactionBytes = 0;
  struct SharedStorage {};

  struct Arguments {
    const Place* places = nullptr;  // one for each group
    View out, bias;
  };
  using Params = Arguments;

  template <class Problems>
  static Params to_underlying_arguments(const Problems&, const Arguments& arguments, void*) {
    return arguments;
  }

  template <class Problems>
  static size_t get_workspace_size(const Problems&, const Arguments&, int) {
    return 0;
  }

  template <class Problems>
  static bool can_implement(const Problems&, const Arguments&) {
    return true;
  }

  __device__ __forceinline__ LaneStore(const Params& params, SharedStorage&) : params_(params) {}

  // For the blockwise kernels, whose sums are in registers already, as `load` put them there.
  template <class Problem, class Tile, class Coord, class Sums, class Load>
  __device__ __forceinline__ void operator()(Problem problem, Tile, Coord coord, const Sums& sums,
                                             SharedStorage&, Load load) const {
    using namespace cute;
    const auto mine = share_of(load, make_identity_tensor(Shape<_128, Int<kLength>>{}));
    static_assert(is_same_v<decltype(shape(mine)), decltype(shape(sums))>);
    static_assert(is_one_lane_in_order(decltype(mine.layout()){}));

    const int lane = get<0>(coord) * 128 + get<0>(mine(0)), first = get<1>(coord) * kLength;
    const bool live = lane < get<0>(problem);
    const int count = get<1>(problem) - first;
    const Place place = params_.places[get<3>(coord)];
    if constexpr (kSwapAB) {
      if (live) store_column(sums, place.batch, place.row + first, lane, count);
    } else {
      store_row(sums, place.batch, place.row + lane, first, count, live);
    }
  }

  // For the block-scaled kernel, whose sums are in tensor memory. CUTLASS has waited for them.
  template <bool kOverlapping, class Pipeline, class State, class Problem, class Tile, class Coord,
            class Stored>
  __device__ __forceinline__ auto operator()(Pipeline pipeline, State state, Problem problem, Tile tile,
                                             Coord coord, const Stored& stored, SharedStorage& shared) const {
    using namespace cute;
    static_assert(!kOverlapping);
    const auto pieces = flat_divide(stored(make_coord(_, _), _0{}, _0{}), EpilogueTile{});
    const auto load = make_tmem_copy(CopyOpT2R{}, pieces(_, _, _0{}, _0{}));
    const auto from = load.get_slice(threadIdx.x % ThreadCount).partition_S(pieces);
    auto sums = make_tensor<float>(shape(share_of(load, make_identity_tensor(Shape<_128, Int<kLength>>{}))));
#pragma unroll
    for (int piece = 0; piece < size<4>(sums); ++piece)
      copy(load, from(_, _, _, _0{}, piece), sums(_, _, _, _0{}, piece));
    cutlass::arch::fence_view_async_tmem_load();
    pipeline.consumer_release(state);
    ++state;
    (*this)(problem, tile, coord, sums, shared, load);
    return cute::make_tuple(state);
  }

 private:
  // The elements of a tile whose sums this thread gets.
  template <class Load, class Tile>
  static __device__ __forceinline__ auto share_of(const Load& load, const Tile& tile) {
    return load.get_slice(threadIdx.x % ThreadCount).partition_D(cute::flat_divide(tile, EpilogueTile{}));
  }

  // Whether a thread's i-th sum lies i columns after its first, which the stores below rely on.
  template <class Offsets>
  static __host__ __device__ constexpr bool is_one_lane_in_order(Offsets) {
    using Wanted = cute::Layout<cute::Int<kLength>, cute::E<1>>;
    return cute::is_same_v<decltype(cute::coalesce(Offsets{})), Wanted>;
  }

  __device__ __forceinline__ float bias_at(int batch, int column) const {
    const View& bias = params_.bias;
    return load_float(bias.at(batch, 0, column), bias.element);
  }

  // A warp's threads have neighbouring columns, so these single stores coalesce.
  template <class Sums>
  __device__ __forceinline__ void store_column(const Sums& sums, int batch, int row, int column,
                                               int count) const {
    const View& out = params_.out;
    const float bias = params_.bias.data != nullptr ? bias_at(batch, column) : 0;
    char* to = out.at(batch, row, column);
#pragma unroll
    for (int i = 0; i < kLength; ++i, to += out.row_stride) {
      if (i < count) store_float(to, out.element, sums(i) + bias);
    }
  }

  // The whole warp must come here, live or not: each thread loads one bias in 32 for all.
  template <class Sums>
  __device__ __forceinline__ void store_row(const Sums& sums, int batch, int row, int column, int count,
                                            bool live) const {
    const View& out = params_.out;
    const int bytes = bytes_of(out.element), in_warp = threadIdx.x % 32;
    const bool aligned = out.has_aligned_rows(bytes);
#pragma unroll
    for (int start = 0; start < kLength; start += 32) {
      float values[32];
#pragma unroll
      for (int i = 0; i < 32; ++i) values[i] = sums(start + i);
      if (params_.bias.data != nullptr) {
        const float bias = start + in_warp < count ? bias_at(batch, column + start + in_warp) : 0;
#pragma unroll
        for (int i = 0; i < 32; ++i) values[i] += __shfl_sync(~0u, bias, i);
      }
      char* to = out.at(batch, row, column + start);
      if (live && aligned && start + 32 <= count) {
        store_vectors(reinterpret_cast<uint4*>(to), values);
      } else if (live) {
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          if (start + i < count) store_float(to + i * bytes, out.element, values[i]);
        }
      }
    }
  }

  __device__ __forceinline__ void store_vectors(uint4* to, const float (&values)[32]) const {
    const Element element = params_.out.element;
    const auto single = [&](int i) { return __float_as_uint(values[i]); };
    const auto pair = [&](int i) { return pack_pair(values[i], values[i + 1], element); };
    if (element == Element::kFloat32) {
#pragma unroll
      for (int i = 0; i < 32; i += 4) *to++ = {single(i), single(i + 1), single(i + 2), single(i + 3)};
    } else {
#pragma unroll
      for (int i = 0; i < 32; i += 8) *to++ = {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
    }
  }

  const Params& params_;
};

template <class Store>
struct Epilogue : cutlass::epilogue::collective::detail::Sm100TmaWarpSpecializedAdapter<Store> {
  using cutlass::epilogue::collective::detail::Sm100TmaWarpSpecializedAdapter<
      Store>::Sm100TmaWarpSpecializedAdapter;

  // The operands' buffers follow this, and so begin where the pattern of the 128-byte swizzle does.
  struct alignas(1024) TensorStorage : Store::SharedStorage {};
};

}  // namespace fp8blk::sm100
