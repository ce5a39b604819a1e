// These loops do nothing but a kernel's innermost arithmetic, so that a benchmark can find its limit.
#pragma once

#include "vectors.h"

namespace specphase {
namespace {

template <size_t kOperandBits>
size_t repeat_integer_products(size_t rounds) {
  Pairs dots[kTile.accumulators] = {}, operand{};
  for (size_t round = 0; round < rounds; ++round) {
  UNROLLED for (Pairs& dot : dots) {
      hide(operand);
      dot = add_products<kOperandBits>(operand, operand, dot);
    }
  }
  UNROLLED for (Pairs& dot : dots) hide(dot);
  return rounds * kTile.accumulators * kLanes * 32 / kOperandBits;
}

size_t repeat_float_products(size_t rounds) {
  constexpr size_t kRows = kTile.accumulators / kPanelVectors;
  alignas(64) const Pair line[kPanel] = {};
  const float* rows[kRows];
  float operand[2] = {};
  point_at_rows({operand, 0}, 0, rows);
  Floats sums[kRows][kPanelVectors] = {};
  for (size_t round = 0; round < rounds; ++round) multiply_line<kRows>(line, 0, rows, sums);
  UNROLLED for (size_t sum = 0; sum < kTile.accumulators; ++sum) hide(sums[sum / kPanelVectors][sum % kPanelVectors]);
  return rounds * kRows * 2 * kPanel;
}

size_t repeat_products(size_t operand_bits, size_t rounds) {
  if (operand_bits == 8) return repeat_integer_products<8>(rounds);
  return operand_bits == 16 ? repeat_integer_products<kOperandBitsBesideBytes>(rounds) : repeat_float_products(rounds);
}

}  // namespace
}  // namespace specphase
