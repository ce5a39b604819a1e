// Beside quantised weights, each block of a row becomes integers with one scale.
#pragma once

#include "unpacking.h"

namespace specphase {
namespace {

// A block is kIntegers words, its scale, the sum at which its products start, and minus the sum of its
// values. That start cancels the bias of the weights' levels.
//
// A word of bytes has four neighbouring inputs. Two words of 16 bits have their even ones and their odd ones.
template <Codes kCodes>
struct Operand {
  static constexpr CodeTraits kTraits = traits_of(kCodes);
  static constexpr size_t kBits = kTraits.fills_bytes ? kOperandBitsBesideBytes : 8;
  static constexpr size_t kIntegers = kTraits.block * kBits / 32;
  static constexpr size_t kScale = kIntegers, kStart = kIntegers + 1, kNegatedSum = kIntegers + 2;
  static constexpr size_t kWords = kCodes == Codes::kFp8 ? kTraits.block : kIntegers + 3;
};

inline Ints magnitude_bits(Floats values) { return (Ints)values & 0x7FFFFFFF; }

// This is exact for |values| < 2^22.
inline Pairs nearest_integers(Floats values) {
  const Floats rounder = splat(0x1.8p23f);
  return (Pairs)(values + rounder) - (Pairs)rounder;
}

template <Codes kCodes>
void encode_blocks(const float* row, size_t count, float* operand) {
  using Row = Operand<kCodes>;
  constexpr size_t kInputs = Row::kTraits.block, kVectors = kInputs / kLanes;
  constexpr Pair kMask = (1u << Row::kBits) - 1;
  for (size_t first = 0; first < padded_to(count, kUnitInputs); first += kInputs, operand += Row::kWords) {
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

    Pair integers[kInputs], words[Row::kWords];
    Pairs sums{};
    UNROLLED for (size_t vector = 0; vector < kVectors; ++vector) {
      const Pairs rounded = nearest_integers(values[vector] * (1 / scale));
      store(integers + vector * kLanes, rounded);
      sums += rounded;
    }
    if constexpr (Row::kBits == 8) {
      std::uint8_t bytes[kInputs];
      for (size_t input = 0; input < kInputs; ++input) bytes[input] = static_cast<std::uint8_t>(integers[input]);
      __builtin_memcpy(words, bytes, sizeof bytes);
    } else {
      UNROLLED for (size_t word = 0; word < Row::kIntegers; ++word) {
        const Pair* const from = integers + word / 2 * 4 + word % 2;
        words[word] = (from[0] & kMask) | from[2] << 16;
      }
    }
    Pair halves[2] = {};  // These sum the inputs that meet a word's low half, and its high half.
    UNROLLED for (size_t lane = 0; lane < kLanes; ++lane) halves[lane % 4 / 2] += sums[lane];
    words[Row::kScale] = bit_cast<Pair>(scale);
    words[Row::kStart] = start_of_sums<Row::kBits>(-halves[0] * Row::kTraits.bias, -halves[1] * Row::kTraits.bias);
    words[Row::kNegatedSum] = bit_cast<Pair>(-scale * static_cast<std::int32_t>(halves[0] + halves[1]));
    __builtin_memcpy(operand, words, sizeof words);
  }
}

void encode_bf16(const float* row, size_t count, float* operand) {
  for (size_t i = 0; i < count; i += kLanes) store_operand(operand, i, load_up_to(row + i, count - i));
}

void encode_beside_fp8(const float* row, size_t count, float* operand) {
  for (size_t i = 0; i < padded_to(count, kUnitInputs); ++i) operand[i] = i < count ? row[i] * kFp8Shortfall : 0;
}

}  // namespace
}  // namespace specphase
