// This path has sixteen lanes. Operands are rounded to bfloat16 or to bytes, so one instruction takes a
// panel's whole line.
#include "avx512.h"

#include "vectors.h"

namespace specphase {
namespace {

inline Pairs splat_word(const float* word) {
  int bits;
  __builtin_memcpy(&bits, word, sizeof bits);
  return (Pairs)_mm512_set1_epi32(bits);
}

// Each float of an operand is the storage of one Pair.
inline void store_operand(float* operand, size_t input, Floats values) {
  const __m256bh rounded = _mm512_cvtneps_pbh(values);
  __builtin_memcpy(operand + input / 2, &rounded, sizeof rounded);
}

template <size_t kRows>
ALWAYS_INLINE void multiply_line(const Pair* panel, size_t line, const float* const (&operands)[kRows],
                                 Floats (&sums)[kRows][1]) {
  const Pairs weights = load(panel + line * kPanel);
  UNROLLED for (size_t row = 0; row < kRows; ++row) {
    sums[row][0] = _mm512_dpbf16_ps(sums[row][0], (__m512bh)weights, (__m512bh)splat_word(operands[row] + line));
  }
}

constexpr size_t kOperandBitsBesideBytes = 8;

inline Floats from_fp16(Halves halves) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)halves); }

inline Pairs look_up(const std::uint8_t (&table)[16], Pairs codes) {
  const __m128i levels = _mm_load_si128(reinterpret_cast<const __m128i*>(table));
  return (Pairs)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, levels), (__m512i)codes);
}

template <size_t>
constexpr Pair start_of_sums(Pair low, Pair high) {
  return low + high;
}

template <size_t>
ALWAYS_INLINE Pairs add_products(Pairs weights, Pairs inputs, Pairs sums) {
  return (Pairs)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}

template <size_t>
ALWAYS_INLINE Pairs total_of_products(Pairs sums) {
  return sums;
}

}  // namespace
}  // namespace specphase

#include "table.h"

constexpr specphase::Kernels specphase::kAvx512Kernels = kernel_table("avx512", kAvx512Recurrent);
