// How fitted_numbers.cpp keys its numbers by variant, so that the two tables may have any order and a missing
// row fails to compile. Plain C++.
#pragma once

#include <span>

#include "sm90/fp8_gemm/plan/cost_correction.h"

namespace fp8blk::sm90::fp8 {

struct FittedRow {
  VariantKey key;
  double block, tile;  // see CostConstants
  HiddenUnits units;   // see CorrectionWeights
};

// One member of the rows, in the order of kVariants.
template <class T>
consteval std::array<T, kVariantCount> by_variant(std::span<const FittedRow> rows, T FittedRow::* member) {
  std::array<T, kVariantCount> values{};
  for (int index = 0; index < kVariantCount; ++index) {
    const auto row = std::ranges::find(rows, kVariants[swept_variant(index)].key(), &FittedRow::key);
    if (row == rows.end())
      throw "a variant has no row in fitted_numbers.cpp: copy a similar one's, and refit";
    values[index] = *row.*member;
  }
  return values;
}

}  // namespace fp8blk::sm90::fp8
