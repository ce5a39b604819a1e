// Without bfloat16 instructions, operands stay float32 and weights are widened as they are read.
#pragma once

#include "vectors.h"

namespace specphase {
namespace {

inline void store_operand(float* operand, size_t input, Floats values) { store(operand + input, values); }

template <size_t kRows>
ALWAYS_INLINE void multiply_line(const Pair* panel, size_t line, const float* const (&operands)[kRows],
                                 Floats (&sums)[kRows][kPanelVectors]) {
  UNROLLED for (size_t half = 0; half < 2; ++half) {
    // Makes the compiler load again: keeping the line or the inputs in registers would spill the sums.
    asm volatile("" ::: "memory");
    Floats weights[kPanelVectors];
    UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
      const Pairs pairs = load(panel + line * kPanel + vector * kLanes);
      weights[vector] = half == 0 ? firsts(pairs) : seconds(pairs);
    }
    UNROLLED for (size_t row = 0; row < kRows; ++row) {
      const Floats input = splat(operands[row][2 * line + half]);
      UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
        sums[row][vector] = multiply_add(weights[vector], input, sums[row][vector]);
      }
    }
  }
}

}  // namespace
}  // namespace specphase
