// Multiplies rows by panels of quantised weights. A block's dot product is an exact integer, and each output
// is one chain of multiply-adds over its blocks in order.
#pragma once

#include "vectors.h"

namespace specphase {
namespace {

// A block of a row is kIntegers words of integers, their scale, and what cancels the bias of the weights.
// Field f of word w is input f * kIntegers + w, as in a block of weights.
template <Format kFormat>
struct Operand {
  static constexpr size_t kBits = kFormat == Format::kInt8 ? kInt8OperandBits : 8;
  static constexpr size_t kIntegers = Block<kFormat>::kInputs * kBits / 32;
  static constexpr size_t kScale = kIntegers, kCorrection = kIntegers + 1, kWords = kIntegers + 2;
};

// GCC has a built-in for this only from version 11.
template <class To, class From>
inline To bit_cast(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

inline Ints magnitude_bits(Floats values) { return (Ints)values & 0x7FFFFFFF; }

// This is exact for |values| < 2^22.
inline Pairs nearest_integers(Floats values) {
  const Floats rounder = splat(0x1.8p23f);
  return (Pairs)(values + rounder) - (Pairs)rounder;
}

template <Format kFormat>
void encode_blocks(const float* row, size_t count, float* operand) {
  using Row = Operand<kFormat>;
  constexpr size_t kInputs = Block<kFormat>::kInputs, kVectors = kInputs / kLanes;
  constexpr Pair kMask = (1u << Row::kBits) - 1;
  const size_t padded = padded_to(count, 2 * kInputs);
  for (size_t first = 0; first < padded; first += kInputs, operand += Row::kWords) {
    Floats values[kVectors];
    // Compared as integers, NaN is the largest, and so reaches the scale. The floor keeps 1 / scale finite.
    Ints tops = magnitude_bits(splat(0x1p-100f));
    UNROLLED for (size_t vector = 0; vector < kVectors; ++vector) {
      const size_t input = lesser(first + vector * kLanes, count);
      values[vector] = load_up_to(row + input, count - input);
      tops = magnitude_bits(values[vector]) > tops ? magnitude_bits(values[vector]) : tops;
    }
    std::int32_t top = 0;
    for (size_t lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    const float scale = bit_cast<float>(top) / (kMask / 2);

    Pair integers[kInputs], words[Row::kWords] = {}, sum = 0;
    UNROLLED for (size_t vector = 0; vector < kVectors; ++vector) {
      store(integers + vector * kLanes, nearest_integers(values[vector] * (1 / scale)));
    }
    for (size_t input = 0; input < kInputs; ++input) sum += integers[input];
    for (size_t word = 0; word < Row::kIntegers; ++word) {
      UNROLLED for (size_t field = 0; field < 32 / Row::kBits; ++field) {
        words[word] |= (integers[field * Row::kIntegers + word] & kMask) << field * Row::kBits;
      }
    }
    words[Row::kScale] = bit_cast<Pair>(scale);
    words[Row::kCorrection] = -(sum * Block<kFormat>::kBias);
    __builtin_memcpy(operand, words, sizeof words);
  }
}

// Gives the codes that meet one word of an operand, in fields as wide as that word's.
template <Format kFormat>
ALWAYS_INLINE Pairs unpack_codes(Pairs codes, size_t part) {
  if constexpr (Block<kFormat>::kBits == Operand<kFormat>::kBits) return codes;
  if constexpr (kFormat == Format::kInt8) return part == 0 ? codes & 0x00FF00FFu : (Pairs)((Shorts)codes >> 8);
  const Pairs bytes = codes >> 4 * part & 0x0F0F0F0Fu;
  return kFormat == Format::kNvfp4 ? nvfp4_levels(bytes) : bytes;
}

// Adds block `block` of the stripes at `streams` to sums[kRows][kGroupOutputs].
template <Format kFormat, size_t kRows, size_t kPanels>
ALWAYS_INLINE void multiply_block(const Pair* const (&streams)[kPanels], const float* const (&rows)[kRows],
                                  size_t block, std::uintptr_t& ahead, std::uintptr_t step, float* sums) {
  using Row = Operand<kFormat>;
  constexpr size_t kLines = Block<kFormat>::kLines;
  Pairs dots[kPanels][kRows][kPanelVectors] = {};
  UNROLLED for (size_t line = 0; line < kLines; ++line) {
    prefetch_each(streams, ahead, step);
    UNROLLED for (size_t part = 0; part < Row::kIntegers / kLines; ++part) {
      UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
        // This is as in widening.h, but one vector per line leaves enough registers for the inputs.
        if (kPanelVectors > 1 || panel == 0) asm volatile("" ::: "memory");
        const Pair* codes = streams[panel] + (1 + block * kLines + line) * kPanel;
        Pairs weights[kPanelVectors];
        UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
          weights[vector] = unpack_codes<kFormat>(load(codes + vector * kLanes), part);
        }
        UNROLLED for (size_t row = 0; row < kRows; ++row) {
          const Pairs inputs = splat_word(rows[row] + block * Row::kWords + part * kLines + line);
          UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
            Pairs& dot = dots[panel][row][vector];
            dot = add_products<Row::kBits>(weights[vector], inputs, dot);
          }
        }
      }
    }
  }
  UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
    asm volatile("" ::: "memory");
    Floats scales[kPanelVectors];
    UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
      const Pairs pairs = load(streams[panel] + vector * kLanes);
      scales[vector] = block == 0 ? firsts(pairs) : seconds(pairs);
    }
    UNROLLED for (size_t row = 0; row < kRows; ++row) {
      const float* operand = rows[row] + block * Row::kWords;
      const Pairs correction = splat_word(operand + Row::kCorrection);
      const Floats scale = (Floats)splat_word(operand + Row::kScale);
      UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
        const Pairs dot = total_of_products<Row::kBits>(dots[panel][row][vector]) + correction;
        const Floats scaled = __builtin_convertvector((Ints)dot, Floats) * scale;
        float* sum = sums + row * kGroupOutputs + panel * kPanel + vector * kLanes;
        store(sum, multiply_add(scaled, scales[vector], load(sum)));
      }
    }
  }
}

// The registers hold a block's integers, so the sums stay in the first-level cache.
template <Format kFormat, size_t kRows, size_t kPanels>
__attribute__((noinline)) void multiply_stripes(const Pair* const* panels, const Turn& turn, Rows operands,
                                                float* sums) {
  constexpr size_t kLines = Block<kFormat>::kStripeLines, kWords = 2 * Operand<kFormat>::kWords;
  const float* rows[kRows];
  point_at_rows(operands, turn.begin / kLines * kWords, rows);
  const Pair* streams[kPanels];
  UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
    streams[panel] = panels[panel] + turn.begin * kPanel;
  }
  const std::uintptr_t step = turn.prefetch_step;
  std::uintptr_t ahead = turn.prefetch_from - turn.begin * kLineBytes;
  for (size_t left = turn.end - turn.begin; left > 0; left -= kLines) {
    prefetch_each(streams, ahead, step);
    multiply_block<kFormat>(streams, rows, 0, ahead, step, sums);
    multiply_block<kFormat>(streams, rows, 1, ahead, step, sums);
    UNROLLED for (size_t row = 0; row < kRows; ++row) rows[row] += kWords;
    UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) streams[panel] += kLines * kPanel;
    ahead -= kLines * kLineBytes;
  }
}

}  // namespace
}  // namespace specphase
