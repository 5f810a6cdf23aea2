// The compiled forms of the sm100 GEMM. Each is instantiated in a file kernel_<name>.cu of its own.
#pragma once

namespace fp8blk::sm100 {

enum class Variant { kFewTokens, kOneSm, kTwoSms, kRowScales, kFineGroups, kMxfp8 };

struct VariantSpec {
  const char* name;
  int tokens, weights;    // a tile's rows of `a` and of `w`
  int weights_per_scale;  // rows of `w`; each token has scales of its own
  int k_per_scale;
  int sms = 1;           // that share a tile
  bool swap_ab = false;  // the weights are CUTLASS's A, and fill the 128 lanes of tensor memory
  bool exponents =
      false;  // the tensor cores apply UE8M0 scales; otherwise fp32 ones are applied in registers
};

// A thread holds a lane's sums and all their scales, so the variants with more scales have narrower tiles.
constexpr VariantSpec spec_of(Variant variant) {
  constexpr VariantSpec kSpecs[] = {
      {"few tokens", 32, 128, 128, 128, 1, true}, {"one SM", 128, 128, 128, 128},
      {"two SMs", 256, 128, 128, 128, 2},         {"row scales", 64, 128, 1, 128, 1, true},
      {"fine groups", 32, 128, 1, 32, 1, true},   {"MXFP8", 128, 128, 1, 32, 1, false, true},
  };
  return kSpecs[static_cast<int>(variant)];
}

// Calls `f.operator()<variant>()`.
template <class F>
auto with_variant(Variant variant, F f) {
  switch (variant) {
    case Variant::kFewTokens:
      return f.template operator()<Variant::kFewTokens>();
    case Variant::kOneSm:
      return f.template operator()<Variant::kOneSm>();
    case Variant::kTwoSms:
      return f.template operator()<Variant::kTwoSms>();
    case Variant::kRowScales:
      return f.template operator()<Variant::kRowScales>();
    case Variant::kFineGroups:
      return f.template operator()<Variant::kFineGroups>();
    default:
      return f.template operator()<Variant::kMxfp8>();
  }
}

}  // namespace fp8blk::sm100
