// Adds the bias to a tile's sums and stores them. CUTLASS's own epilogues fix the types and the alignment at
// compile time, which would multiply the kernels by three or more.
//
// Each warp has 16 rows. 16-bit results in aligned rows leave through its own buffer and TMA, while the next
// tile is multiplied; any others go straight from registers.
#pragma once

#include <cute/tensor.hpp>
//
#include <cutlass/epilogue/collective/detail.hpp>

#include "common/elements.cuh"
#include "common/tensor_map.h"

namespace fp8blk::sm90::stock {

constexpr int kTileSide = 128, kWarpRows = 16, kBoxColumns = 64;

class WarpStore {
 public:
  // What CUTLASS's kernel asks of an epilogue. It only passes the element types and strides on.
  using ElementC = void;
  using ElementD = float;
  using StrideC = cute::Stride<int64_t, cute::_1, int64_t>;
  using StrideD = StrideC;

  struct alignas(1024) SharedStorage {  // where the pattern of the 128-byte swizzle begins
    uint4 boxes[kTileSide / kWarpRows][kWarpRows][8];
  };

  struct Arguments {
    View out, bias;
  };

  struct Params {
    CUtensorMap map;
    View out, bias;
    bool has_map;
  };

  template <class Problem>
  static Params to_underlying_arguments(const Problem& problem, const Arguments& arguments, void*) {
    const View& out = arguments.out;
    const int m = cute::get<0>(problem), n = cute::get<1>(problem);
    Params params{{}, out, arguments.bias, out.has_aligned_rows(2) && n % 8 == 0};
    if (params.has_map) {
      encode_tensor_map(params.map, out,
                        {CU_TENSOR_MAP_DATA_TYPE_UINT16, n, m, 1, kBoxColumns, kWarpRows,
                         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE});
    }
    return params;
  }

  template <class Problem>
  static size_t get_workspace_size(const Problem&, const Arguments&) {
    return 0;
  }

  __device__ __forceinline__ explicit WarpStore(const Params& params) : params_(params) {}

  // Sum 4 * j + 2 * half + i is in the lane's row + 8 * half, and its column + 8 * j + i.
  template <class Problem, class Tile, class Coord, class Sums, class Mma, class Residue>
  __device__ __forceinline__ void operator()(Problem problem, Tile, Coord coord, Sums sums, Mma, Residue,
                                             int thread, char* shared) const {
    static_assert(decltype(cute::size(sums))::value == kTileSide / 2);
    const int m = cute::get<0>(problem), n = cute::get<1>(problem), warp = thread / 32, lane = thread % 32;
    const int top = cute::get<0>(coord) * kTileSide + warp * kWarpRows,
              left = cute::get<1>(coord) * kTileSide;
    if (top >= m || left >= n) return;
    const int column = left + lane % 4 * 2;
    if (params_.bias.data != nullptr) add_bias(sums, column, n);
    if (!params_.has_map) return store_directly(sums, top + lane / 4, column, m, n);

    auto& box = reinterpret_cast<SharedStorage*>(shared)->boxes[warp];
    params_.out.element == Element::kBFloat16 ? store_boxes<Element::kBFloat16>(sums, box, top, left, n, lane)
                                              : store_boxes<Element::kFloat16>(sums, box, top, left, n, lane);
  }

 private:
  template <class Sums>
  __device__ __forceinline__ void add_bias(Sums& sums, int column, int n) const {
    const View& bias = params_.bias;
#pragma unroll
    for (int i = 0; i < kTileSide / 4; ++i) {
      const float value = load_float(bias.at(0, 0, least(column + i / 2 * 8 + i % 2, n - 1)), bias.element);
      sums(i / 2 * 4 + i % 2) += value, sums(i / 2 * 4 + i % 2 + 2) += value;
    }
  }

  // The buffer holds half of the warp's columns, which leaves room for a sixth stage. One stmatrix writes 16
  // columns: lanes 0 to 15 name the rows of the first 8, and the others of the next.
  template <Element kElement, class Sums, class Box>
  __device__ __forceinline__ void store_boxes(const Sums& sums, Box& box, int top, int left, int n,
                                              int lane) const {
#pragma unroll
    for (int start = 0; start < kTileSide; start += kBoxColumns) {
      if (left + start >= n) break;
      if (lane == 0) cute::tma_store_wait<0>();  // the last box has left the buffer
      __syncwarp();
#pragma unroll
      for (int step = 0; step < kBoxColumns / 16; ++step) {
        const int first = start / 2 + 8 * step;
        const auto pair = [&](int i) { return pack_pair(sums(first + i), sums(first + i + 1), kElement); };
        uint4& to = box[lane % 16][(2 * step + lane / 16) ^ lane % 8];
        cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6),
                                      reinterpret_cast<cute::uint128_t&>(to));
      }
      cute::tma_store_fence();
      __syncwarp();
      if (lane == 0) {
        cute::SM90_TMA_STORE_3D::copy(&params_.map, box, left + start, top, 0);
        cute::tma_store_arrive();
      }
      __syncwarp();
    }
  }

  template <class Sums>
  __device__ __forceinline__ void store_directly(const Sums& sums, int row, int column, int m, int n) const {
    const View& out = params_.out;
    const bool in_pairs = out.element == Element::kFloat32 && out.has_aligned_rows(4);
#pragma unroll
    for (int i = 0; i < kTileSide / 2; i += 2) {
      const int own_row = row + i % 4 * 4, own_column = column + i / 4 * 8;
      if (own_row >= m || own_column >= n) continue;
      char* to = out.at(0, own_row, own_column);
      if (in_pairs && own_column + 1 < n) {
        *reinterpret_cast<float2*>(to) = {sums(i), sums(i + 1)};
      } else {
        store_float(to, out.element, sums(i));
        if (own_column + 1 < n) store_float(to + out.column_stride, out.element, sums(i + 1));
      }
    }
  }

  const Params& params_;
};

using Epilogue = cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<WarpStore>;

}  // namespace fp8blk::sm90::stock
