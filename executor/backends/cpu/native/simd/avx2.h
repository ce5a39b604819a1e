// The `avx2` path's units share this vector of eight lanes.
#pragma once

#include <immintrin.h>

#include "../kernels.h"
#include "../tuning.h"

namespace specphase {
namespace {

using Floats = float __attribute__((vector_size(32)));
constexpr tuning::Tile kTile = tuning::kAvx2Tile;

// Given the intrinsic, GCC lets a sum wander into a factor's register, and a full tile then spills.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

inline bool any_above(Floats values, Floats bar) {
  return _mm256_movemask_ps(_mm256_cmp_ps(values, bar, _CMP_GT_OQ));
}

}  // namespace
}  // namespace specphase
