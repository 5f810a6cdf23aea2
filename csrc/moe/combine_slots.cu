// Weights each slot's product, and sums a token's slots in their order.
#include "common/launch.cuh"
#include "moe/expert_ids.cuh"
#include "quantize/bias.cuh"
#include "quantize/strip.cuh"

namespace fp8blk {
namespace {

constexpr int kThreads = 128, kMaxGridRows = 65535;
constexpr int kBatch = 8;  // slots whose loads overlap

// A thread takes a `Word` of neighbouring columns. With 16-bit values and no bias, two CTAs fit on an SM
// beside the fused experts.
template <Element kElement, class Word, bool kHasBias>
__global__ void __launch_bounds__(kThreads, kHasBias                        ? 4
                                            : kElement == Element::kFloat32 ? 6
                                                                            : 8)
    combine_slots(const __grid_constant__ Slots slots, const __grid_constant__ CombineParams params) {
  using Bits = typename RawStrip<kElement>::Bits;
  constexpr int kValues = sizeof(Word) / sizeof(Bits);
  union Values {
    Word word;
    Bits bits[kValues];
  };
  let_next_kernel_start();
  if (!params.slots_are_settled) wait_for_previous_kernel();
  const int out_row = blockIdx.x, token = params.sum ? out_row : blockIdx.x / slots.top_k;
  const int begin = params.sum ? 0 : out_row - token * slots.top_k,
            end = params.sum ? slots.top_k : begin + 1;
#pragma unroll 1
  for (unsigned word = blockIdx.y * kThreads + threadIdx.x; word < unsigned(params.columns) / kValues;
       word += gridDim.y * kThreads) {
    float total[kValues] = {};
#pragma unroll 1
    for (int first = begin; first < end; first += kBatch) {
      int rows[kBatch];
      float weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        rows[i] = first + i < end ? __ldcg(slots.rows + token * slots.top_k + first + i) : -1;
        weights[i] = params.factor;
      }
      if (params.apply_weights) {
        uint32_t bits[kBatch];
        with_bits_type(slots.weights.element, [&]<class WeightBits>(WeightBits) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            bits[i] = __ldcg(
                reinterpret_cast<const WeightBits*>(slots.weights.at(0, token, min(first + i, end - 1))));
        });
#pragma unroll
        for (int i = 0; i < kBatch; ++i) weights[i] *= bits_to_float(bits[i], slots.weights.element);
      }
      int experts[kBatch];
      if constexpr (kHasBias) {
        const char* addresses[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) addresses[i] = slots.ids.at(0, token, min(first + i, end - 1));
        load_experts(slots, addresses, experts);
      }
      wait_for_previous_kernel();
      const auto is_live = [&](int i) { return unsigned(rows[i]) < unsigned(params.product_rows); };
      Values products[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Read once, so they should not push the products that are still in L2 out of it.
        if (is_live(i))
          products[i].word = __ldcs(reinterpret_cast<const Word*>(params.products.row(0, rows[i])) + word);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!is_live(i)) continue;
        float values[kValues];
#pragma unroll
        for (int j = 0; j < kValues; ++j) values[j] = bits_to_float(products[i].bits[j], kElement);
        if constexpr (kHasBias) add_bias(values, params.bias, experts[i], word * kValues);
#pragma unroll
        for (int j = 0; j < kValues; ++j) total[j] += values[j] * weights[i];
      }
    }
    Values result;
#pragma unroll
    for (int j = 0; j < kValues; ++j)
      result.bits[j] =
          kElement == Element::kFloat32 ? __float_as_uint(total[j]) : pack_pair(total[j], 0, kElement);
    reinterpret_cast<Word*>(params.out.row(0, out_row))[word] = result.word;
  }
}

}  // namespace

void launch_combine_slots(const Slots& slots, const CombineParams& params, cudaStream_t stream) {
  with_float_type(params.out.element, [&](auto element) {
    constexpr Element kElement = decltype(element)::value;
    constexpr int kBytes = bytes_of(kElement), kValues = sizeof(uint4) / kBytes;
    const bool vectors = params.columns % kValues == 0 && params.products.has_aligned_rows(kBytes) &&
                         params.out.has_aligned_rows(kBytes);
    const int words = params.columns / (vectors ? kValues : 1);
    const dim3 grid(slots.tokens * (params.sum ? 1 : slots.top_k),
                    least<unsigned>(blocks_for(words, kThreads), kMaxGridRows));
    const auto kernel = [&]<class Word>(Word) {
      return params.bias.data != nullptr ? combine_slots<kElement, Word, true>
                                         : combine_slots<kElement, Word, false>;
    };
    launch(vectors ? kernel(uint4{}) : kernel(typename RawStrip<kElement>::Bits{}), {grid, kThreads}, stream,
           slots, params);
  });
}

}  // namespace fp8blk
