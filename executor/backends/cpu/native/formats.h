// A few general formats hold every kind of quantised weight exactly. Each pairs a kind of codes, which picks
// the kernel, with a kind of scales, which are widened to floats before the kernel runs:
//
//   weight = (scale * (level - bias) - minimum) * the matrix's factor
//
// Functions here have internal linkage, so that each instruction set's unit gets its own copy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specphase {

using std::size_t;

// A pair is two bfloat16 values, of which the first is the low half, or a word of four bytes.
using Pair = std::uint32_t;

// A panel holds this many outputs. Each cache line of it has one word for each, in that output's lane.
constexpr size_t kPanel = 16;

// A bfloat16 panel is [inputs / 2][kPanel] pairs. Any other is a run of stripes, each with its lines of
// scales and then its units of codes. The last stripe has only the units and the scales that it needs.
constexpr size_t kStripeInputs = 256, kUnitInputs = 32;
constexpr size_t kStripeWords = kStripeInputs / 4, kUnitWords = kUnitInputs / 4;
constexpr size_t kSmallestGroup = 16, kMostGroups = kStripeInputs / kSmallestGroup;

// Codes with a minimum are named unsigned. The FP4 and IQ4 levels come from tables.
enum class Codes { kBf16, kFp8, kInt2, kInt4, kUint4, kInt5, kUint5, kInt6, kInt8, kUint8, kFp4, kIq4 };

enum class Scales {
  kNone,
  kBf16,              // [groups][kPanel] halves
  kFp16,              // The same.
  kFp16AndMinima,     // [groups][scale, minimum][kPanel] halves
  kFp32,              // [groups] lines
  kFp32AndZeros,      // The same, then lines of bytes. A minimum is the scale times such a zero point.
  kBytes,             // A line of float16 super-scales, then lines of the signed bytes that they multiply.
  kSixBitsAndMinima,  // A line of float16 super-scales and super-minima, then 8 + 8 six-bit factors.
};

struct Format {
  Codes codes;
  Scales scales;
  size_t group;  // This many inputs share a scale. It is a power of two, up to kStripeInputs.
};

// Group g is panels g, g + groups, g + 2 * groups, ..., so that each stream runs on into the next group.
struct Matrix {
  Pair* panels;  // [kStreams * groups][lines][kPanel], padded with zeros.
  size_t outputs, inputs, groups, lines;
  Format format;
  float factor;
};

struct StripeShape {
  size_t units, groups, scale_lines, lines;
};

// Readers of files and the quantisers give a stripe in this plain form, and `store_stripe` packs it.
struct PlainStripe {
  Pair codes[kStripeWords][kPanel];  // Word w has inputs 4w to 4w + 3, a byte each.
  Pair scales[kMostGroups][kPanel];  // These are the bits that the format stores, as are the rest.
  Pair minima[kMostGroups][kPanel];
  Pair super_scales[kPanel], super_minima[kPanel];
};

namespace {

struct CodeTraits {
  size_t bits;   // A unit has this many lines.
  size_t block;  // The products of this many inputs are summed exactly, and then scaled.
  Pair bias;
  bool has_minima;
  bool fills_bytes;  // Its levels are too large to be summed in 16 bits.
};

constexpr CodeTraits traits_of(Codes codes) {
  switch (codes) {
    case Codes::kInt2:
      return {2, 32, 3, false, false};  // Its levels are twice its codes.
    case Codes::kInt4:
      return {4, 32, 8, false, false};
    case Codes::kUint4:
      return {4, 32, 0, true, false};
    case Codes::kInt5:
      return {5, 32, 16, false, false};
    case Codes::kUint5:
      return {5, 32, 16, true, false};
    case Codes::kInt6:
      return {6, 16, 32, false, false};
    case Codes::kInt8:
      return {8, 32, 128, false, true};
    case Codes::kUint8:
      return {8, 32, 0, true, true};
    case Codes::kFp4:
      return {4, 16, 12, false, false};
    case Codes::kIq4:
      return {4, 32, 128, false, true};
    case Codes::kFp8:
      return {8, 32, 0, false, true};
    default:
      return {16, 32, 0, false, true};
  }
}

// An FP4 level is twice the code's value, so that it is whole.
alignas(16) constexpr std::uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                     12, 11, 10, 9,  8,  6,  4,  0};
alignas(16) constexpr std::uint8_t kIq4Levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                     129, 141, 153, 166, 181, 197, 217, 241};

constexpr size_t divide_up(size_t value, size_t step) { return (value + step - 1) / step; }

constexpr size_t scale_lines(Scales scales, size_t groups) {
  switch (scales) {
    case Scales::kBf16:
    case Scales::kFp16:
      return divide_up(groups, 2);
    case Scales::kFp16AndMinima:
    case Scales::kFp32:
      return groups;
    case Scales::kFp32AndZeros:
      return groups + divide_up(groups, 4);
    case Scales::kBytes:
      return 1 + divide_up(groups, 4);
    case Scales::kSixBitsAndMinima:
      return 4;
    default:
      return 0;
  }
}

// `inputs` counts those of the matrix from the stripe's first on.
constexpr StripeShape stripe_shape(Format format, size_t inputs) {
  const size_t units = divide_up(inputs < kStripeInputs ? inputs : kStripeInputs, kUnitInputs);
  const size_t groups = divide_up(units * kUnitInputs, format.group);
  const size_t first = scale_lines(format.scales, groups);
  return {units, groups, first, first + units * traits_of(format.codes).bits};
}

}  // namespace
}  // namespace specphase
