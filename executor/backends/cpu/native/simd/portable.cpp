// This path has four lanes, which the compiler maps to SSE2, NEON or scalars.
#include "portable.h"

#include "widening.h"

namespace specphase {
namespace {

using SignedShorts = std::int16_t __attribute__((vector_size(sizeof(Floats))));

// These are the same integers as in avx2.cpp.
constexpr size_t kOperandBitsBesideBytes = 16;

inline Pairs splat_word(const float* word) {
  Pair bits;
  __builtin_memcpy(&bits, word, sizeof bits);
  return Pairs{} + bits;
}

// Subnormals are converted as integers, since arithmetic on subnormal floats can be slow or flushed to zero.
inline Floats from_fp16(Halves halves) {
  const Ints bits = __builtin_convertvector(halves, Ints), magnitude = bits & 0x7FFF;
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7C00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return (Floats)((Pairs)(magnitude < 0x400 ? subnormal : normal) | (Pairs)(bits & 0x8000) << 16);
}

inline Pairs look_up(const std::uint8_t (&table)[16], Pairs codes) {
  using Bytes = std::uint8_t __attribute__((vector_size(sizeof(Floats))));
  Bytes bytes = (Bytes)codes;
  for (size_t byte = 0; byte < sizeof bytes; ++byte) bytes[byte] = table[bytes[byte]];
  return (Pairs)bytes;
}

template <size_t kFieldBits>
constexpr Pair start_of_sums(Pair low, Pair high) {
  return kFieldBits == 16 ? low + high : (low & 0xFFFF) | high << 16;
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

constexpr specphase::Kernels specphase::kPortableKernels = kernel_table("portable", kPortableRecurrent);
