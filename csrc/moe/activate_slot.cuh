// From a slot's rounded gate and up to its activations. The arithmetic is that of swiglu_quantize, bit for
// bit.
#pragma once

#include "moe/moe.h"
#include "quantize/activation.cuh"
#include "quantize/bias.cuh"
#include "quantize/strip.cuh"

namespace fp8blk {

// A strip of bf16, or of fp16 in its place.
using ShortStrip = RawStrip<Element::kBFloat16>;

// Zeros if it does not exist.
__device__ __forceinline__ ShortStrip load_short_strip(const char* aligned, bool exists) {
  ShortStrip raw;
  raw.clear();
  if (exists) raw.load_aligned(aligned);
  return raw;
}

__device__ __forceinline__ void to_floats(const ShortStrip& raw, Element element, Strip& values) {
  if (element == Element::kBFloat16) return raw.to_floats(values);
#pragma unroll
  for (int i = 0; i < kStrip; ++i)
    values[i] = bits_to_float(raw.words[i / 2] >> i % 2 * 16, Element::kFloat16);
}

// The strip from `column` on, of a row of `columns` activations. Past the row's end it is zeros, and reads
// nothing.
__device__ __forceinline__ void activate_slot(const Layer& layer, const char* gate_from, const char* up_from,
                                              int expert, unsigned slot, int column, int columns,
                                              Strip& gate) {
  const bool exists = column < columns, is_gated = layer.activation.is_gated();
  const ShortStrip raw_gate = load_short_strip(gate_from, exists),
                   raw_up = load_short_strip(up_from, exists && is_gated);
  Strip up;
  to_floats(raw_gate, layer.x.element, gate), to_floats(raw_up, layer.x.element, up);
  if (layer.weight_on_input && exists) {
    const Slots& slots = layer.slots;
    const float factor = load_float</*kPastL1=*/true>(
        slots.weights.at(0, slot / slots.top_k, slot % slots.top_k), slots.weights.element);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) gate[i] = __fmul_rn(gate[i], factor), up[i] = __fmul_rn(up[i], factor);
  }
  if (layer.up_bias.data != nullptr && exists) {
    add_bias(gate, layer.up_bias, expert, column);
    if (is_gated) add_bias(up, layer.up_bias, expert, columns + column);
  }
  if (layer.activation.is_plain_swiglu()) {
#pragma unroll
    for (int i = 0; i < kStrip; ++i) gate[i] = plain_swiglu(gate[i], up[i]);
  } else {
    activate(gate, up, layer.activation);
  }
}

}  // namespace fp8blk
