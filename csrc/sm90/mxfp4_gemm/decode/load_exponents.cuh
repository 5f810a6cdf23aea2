// Each quad of math threads takes the exponents of its two weights into shared memory, for all of its part.
#pragma once

#include "sm90/mxfp4_gemm/decode/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::decode {

// The words of the quad's two weights in the part's first K block. Those of the next follow 8 places on.
template <class T>
__device__ __forceinline__ uint2* quad_exponents(const Arguments& args, const MathWarp<T>& warp) {
  return reinterpret_cast<uint2*>(warp.part.stages + args.layout.exponents +
                                  warp.band * args.layout.band_bytes) +
         lane_index() / 4;
}

// The lanes of a quad take K blocks in turn.
template <class T>
class ExponentLoader {
  static constexpr int kRounds = 3;  // whose loads overlap

 public:
  __device__ __forceinline__ ExponentLoader(const Arguments& args, const MathWarp<T>& warp)
      : exponents_(args.exponents), part_(warp.part) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows_[i] = exponent_row(exponents_, part_.column + warp.band * kWarpRows + own_weight(i));
  }

  __device__ __forceinline__ void start_loading(int first = 0) {
    with_piece_type(exponents_, [&]<class Piece>(Piece) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (round > 0 && first + 4 * round >= part_.blocks) break;
        const ExponentColumn<Piece> column(exponents_, part_.first_block + block_of(first, round));
#pragma unroll
        for (int i = 0; i < 2; ++i) words_[round][i] = column.template load</*kPastL1=*/true>(rows_[i]);
      }
    });
  }

  // Gives a reference for each weight, which is usually its largest exponent, and says whether all fit that.
  __device__ __forceinline__ bool finish(uint2* to, uint32_t (&tops)[2]) {
    ExponentRange ranges[2];
#pragma unroll 1
    for (int first = 0;; start_loading(first)) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (round > 0 && first + 4 * round >= part_.blocks) break;
        const uint2 pair =
            to[8 * block_of(first, round)] = {words_[round][0].joined(), words_[round][1].joined()};
        ranges[0].add(pair.x), ranges[1].add(pair.y);
      }
      if ((first += 4 * kRounds) >= part_.blocks) break;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ranges[i].join_lanes(1, 4), tops[i] = max(ranges[i].top(), uint32_t{kRaise + 1});
    return ranges[0].lies_under(tops[0]) & ranges[1].lies_under(tops[1]) &
           (max(tops[0], tops[1]) <= kLargestReference);
  }

 private:
  __device__ __forceinline__ int block_of(int first, int round) const {
    return min(first + 4 * round + lane_index() % 4, part_.blocks - 1);
  }

  const Exponents& exponents_;
  const Part<T>& part_;
  const char* rows_[2];
  ExponentWord words_[kRounds][2];
};

}  // namespace fp8blk::sm90::mxfp4::decode
