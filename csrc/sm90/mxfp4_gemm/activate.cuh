// Turns a staged tile of the experts' first product into tokens of the second.
#pragma once

#include "quantize/activation.cuh"
#include "quantize/encode.cuh"
#include "sm90/mxfp4_gemm/epilogue.cuh"
#include "sm90/mxfp4_gemm/token_order.cuh"

namespace fp8blk::sm90::mxfp4 {

// One K block of the second product, from the staged `half` and, with a gate, the half after it. A lane takes
// kValues neighbours of the reordered block: few where there are few rows, since each instruction then adds
// to the layer's time.
template <class T>
__device__ __forceinline__ void activate_block(const Arguments& args, const Item& item, int half, int warp) {
  constexpr int kValues = T::kTokens > 64 ? kStrip : kRun, kLanes = kBlockK / kValues,
                kRowsInWarp = 32 / kLanes;
  const Layer& layer = args.layer;
  const Tokens& hidden = args.phases[kSecond].tokens;
  const int lane = lane_index() % kLanes, rows = item.rows, first = item.column + half * kBlockK;
  const auto source = [&](int i) {
    return source_of(lane * kValues / kStrip, lane * kValues % kStrip + i / kRun * kRun) + i % kRun;
  };
  const View& bias = layer.up_bias;
  if (warp * kRowsInWarp >= rows) return;
  const auto load_biases = [&](float (&values)[kValues], int begin, int end) {
    uint32_t bits[kValues];
    with_bits_type(bias.element, [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        bits[i] =
            *reinterpret_cast<const Bits*>(bias.at(0, item.weight_batch, min(begin + source(i), end - 1)));
    });
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = bits_to_float(bits[i], bias.element);
  };
  float gate_bias[kValues] = {}, up_bias[kValues] = {};
  if (bias.data != nullptr)
    load_biases(gate_bias, first, args.inner),
        load_biases(up_bias, args.inner + first, args.phases[kFirst].n);
#pragma unroll 1
  for (int top = warp * kRowsInWarp; top < rows; top += T::kMathWarps * kRowsInWarp) {
    const int row = min(top + lane_index() / kLanes, rows - 1);
    float gate[kValues], up[kValues];
    const auto load_as = [&](Element element, float (&values)[kValues], int column) {
#pragma unroll
      for (int i = 0; i < kValues; i += kRun) {
        const uint2 run = *reinterpret_cast<const uint2*>(staged_at<T>(row, column + source(i)));
#pragma unroll
        for (int j = 0; j < kRun; ++j)
          values[i + j] = bits_to_float((j < 2 ? run.x : run.y) >> j % 2 * 16, element);
      }
    };
    const auto load_both = [&](Element element) {
      load_as(element, gate, half * kBlockK), load_as(element, up, kBlockK);
    };
    layer.x.element == Element::kBFloat16 ? load_both(Element::kBFloat16) : load_both(Element::kFloat16);
    if (layer.weight_on_input) {
      const View& weights = layer.slots.weights;
      const int slot = __ldcg(args.agenda.slots + item.row + row), token = args.by_top_k.divide(slot);
      const float factor =
          load_float(weights.at(0, token, slot - token * layer.slots.top_k), weights.element);
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        gate[i] = __fmul_rn(gate[i], factor), up[i] = __fmul_rn(up[i], factor);
    }
    if (bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        gate[i] = __fadd_rn(gate[i], gate_bias[i]), up[i] = __fadd_rn(up[i], up_bias[i]);
    }
    activate(gate, up, layer.activation);
    if (args.inner - first < kBlockK) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) gate[i] = first + source(i) < args.inner ? gate[i] : 0;
    }
    Strip strip;
#pragma unroll
    for (int i = 0; i < kStrip; ++i) strip[i] = i < kValues ? gate[i % kValues] : 0;
    const QuantizedStrip made =
        quantize_strip</*kTinyScales=*/false>(strip, kLanes, kDefaultEps, layer.scale_format);
    if (top + lane_index() / kLanes < rows) {
      char* codes = hidden.codes.row(0, item.row + row) + first + lane * kValues;
      if constexpr (kValues == kStrip) *reinterpret_cast<uint4*>(codes) = made.codes;
      if constexpr (kValues == kRun) *reinterpret_cast<uint32_t*>(codes) = made.codes.x;
      if (lane == 0)
        *reinterpret_cast<float*>(hidden.scales.at(0, item.row + row, first / kBlockK)) =
            made.scale * power_of_two(-hidden.shift);
    }
  }
}

template <class T>
__device__ __forceinline__ void store_activations(const Arguments& args, const Item& item, int warp) {
  static_assert(T::kHalfRows == kBlockK);
  const int halves = args.layer.activation.is_gated() || item.column + kBlockK >= args.inner ? 1 : 2;
  meet_math_warps<T>();
#pragma unroll 1
  for (int half = 0; half < halves; ++half) activate_block<T>(args, item, half, warp);
  meet_math_warps<T>();
  if (threadIdx.x == T::kMathThreads - 1)
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(args.agenda.activated + item.slot_group)
                 : "memory");
}

}  // namespace fp8blk::sm90::mxfp4
