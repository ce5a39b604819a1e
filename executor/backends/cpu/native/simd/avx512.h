// The `avx512` path's units share this vector of sixteen lanes.
#pragma once

#include <immintrin.h>

#include "../kernels.h"
#include "../tuning.h"

namespace specphase {
namespace {

using Floats = float __attribute__((vector_size(64)));
constexpr tuning::Tile kTile = tuning::kAvx512Tile;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline bool any_above(Floats values, Floats bar) { return _mm512_cmp_ps_mask(values, bar, _CMP_GT_OQ); }

}  // namespace
}  // namespace specphase
