// This path has eight lanes, with fused multiply-add.
#include "avx2.h"

#include "widening.h"

namespace specphase {
namespace {

// Whole bytes would saturate vpmaddubsw. Moving their signs across costs as many instructions as 16-bit
// products do, and those round the inputs 256 times more finely.
constexpr size_t kOperandBitsBesideBytes = 16;

// The float broadcast needs no arithmetic unit.
inline Pairs splat_word(const float* word) { return (Pairs)_mm256_broadcast_ss(word); }

inline Floats from_fp16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }

inline Pairs look_up(const std::uint8_t (&table)[16], Pairs codes) {
  const __m128i levels = _mm_load_si128(reinterpret_cast<const __m128i*>(table));
  return (Pairs)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(levels), (__m256i)codes);
}

template <size_t kFieldBits>
constexpr Pair start_of_sums(Pair low, Pair high) {
  return kFieldBits == 16 ? low + high : (low & 0xFFFF) | high << 16;
}

// Bytes are summed in 16-bit halves, which may wrap on the way. With the bias cancelled, a block leaves at
// most 16 * 16 * 127 or 8 * 32 * 127 in each, which is below 2^15.
template <size_t kFieldBits>
ALWAYS_INLINE Pairs add_products(Pairs weights, Pairs inputs, Pairs sums) {
  if constexpr (kFieldBits == 16) {
    sums += (Pairs)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
  } else {
    sums = (Pairs)((Shorts)sums + (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
  }
  hide(sums);  // Otherwise the compiler regroups a block's sums into a tree, and spills.
  return sums;
}

template <size_t kFieldBits>
ALWAYS_INLINE Pairs total_of_products(Pairs sums) {
  return kFieldBits == 16 ? sums : (Pairs)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

}  // namespace
}  // namespace specphase

#include "table.h"

constexpr specphase::Kernels specphase::kAvx2Kernels = kernel_table("avx2", kAvx2Recurrent);
