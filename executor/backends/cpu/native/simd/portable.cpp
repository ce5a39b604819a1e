// This path has four lanes, which the compiler maps to SSE2, NEON or scalars.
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

#include "widening.h"

namespace specphase {
namespace {

using SignedShorts = std::int16_t __attribute__((vector_size(sizeof(Floats))));

// These are the same integers as in avx2.cpp.
constexpr size_t kInt8OperandBits = 16;

inline Pairs splat_word(const float* word) {
  Pair bits;
  __builtin_memcpy(&bits, word, sizeof bits);
  return Pairs{} + bits;
}

// The levels are worked out by comparisons, since SSE2 has no table lookup.
inline Pairs nvfp4_levels(Pairs codes) {
  using Bytes = std::int8_t __attribute__((vector_size(sizeof(Floats))));
  const Bytes low = (Bytes)codes & 7, negative = (Bytes)codes > 7;
  const Bytes magnitude = low + ((low - 4) & (low > 4)) + (2 & (low > 6));
  return (Pairs)(12 + ((magnitude ^ negative) - negative));
}

template <size_t kFieldBits>
ALWAYS_INLINE Pairs add_products(Pairs weights, Pairs inputs, Pairs sums) {
  if constexpr (kFieldBits == 16) {
    const Ints low = (Ints)(inputs << 16) >> 16, high = (Ints)inputs >> 16;
    return sums + (weights & 0xFFFFu) * (Pairs)low + (weights >> 16) * (Pairs)high;
  } else {
    const SignedShorts low = (SignedShorts)((Shorts)inputs << 8) >> 8, high = (SignedShorts)inputs >> 8;
    const Shorts codes = (Shorts)weights;
    return (Pairs)((Shorts)sums + (codes & 0xFF) * (Shorts)low + (codes >> 8) * (Shorts)high);
  }
}

template <size_t kFieldBits>
ALWAYS_INLINE Pairs total_of_products(Pairs sums) {
  return kFieldBits == 16 ? sums : (Pairs)(((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16));
}

}  // namespace
}  // namespace specphase

#include "table.h"

constexpr specphase::Kernels specphase::kPortableKernels = kernel_table("portable");
