// The `portable` path's units share this vector of four lanes.
#pragma once

#include "../kernels.h"
#include "../tuning.h"

namespace specphase {
namespace {

using Floats = float __attribute__((vector_size(16)));
constexpr tuning::Tile kTile = tuning::kPortableTile;

inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  for (int lane = 0; lane < 4; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

inline bool any_above(Floats values, Floats bar) {
  const auto above = values > bar;
  return above[0] | above[1] | above[2] | above[3];
}

}  // namespace
}  // namespace specphase
