#include "stripes.h"

#include <cstring>

namespace specphase {
namespace {

using Line = Pair[kPanel];

constexpr Pair kLowNibbles = 0x0F0F0F0F, kLowBits = 0x01010101;

// Lines may be read as halves. Half-line h is the [kPanel] values from h * kPanel on.
void store_halves(const Line& values, Line* lines, size_t half_line) {
  std::uint16_t halves[kPanel];
  for (size_t lane = 0; lane < kPanel; ++lane) halves[lane] = static_cast<std::uint16_t>(values[lane]);
  std::memcpy(reinterpret_cast<char*>(lines) + half_line * sizeof halves, halves, sizeof halves);
}

// Value i becomes byte i % 4 of word i / 4.
void store_bytes(const Line* values, size_t count, Line* words) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t lane = 0; lane < kPanel; ++lane) words[i / 4][lane] |= (values[i][lane] & 0xFF) << i % 4 * 8;
  }
}

// Three lines hold four words of six-bit values. The fourth word lies in their bytes' top two bits.
void store_six_bits(const Line* __restrict words, Line* __restrict lines) {
  for (size_t line = 0; line < 3; ++line) {
    for (size_t lane = 0; lane < kPanel; ++lane) {
      lines[line][lane] = words[line][lane] | (words[3][lane] << (6 - 2 * line) & 0xC0C0C0C0);
    }
  }
}

// Four lines hold the first four words in their low nibbles, and the others in their high ones.
void store_nibbles(const Line* __restrict words, Line* __restrict lines) {
  for (size_t line = 0; line < 4; ++line) {
    for (size_t lane = 0; lane < kPanel; ++lane) {
      lines[line][lane] = (words[line][lane] & kLowNibbles) | (words[4 + line][lane] & kLowNibbles) << 4;
    }
  }
}

void store_unit(const Line* words, Codes codes, Line* lines) {
  const size_t bits = traits_of(codes).bits;
  if (codes == Codes::kFp8) {
    // Each half holds two inputs, so that a vector of halves turns into float16 values.
    for (size_t half_line = 0; half_line < 2 * kUnitWords; ++half_line) {
      Line halves;
      for (size_t lane = 0; lane < kPanel; ++lane)
        halves[lane] = words[half_line / 2][lane] >> half_line % 2 * 16;
      store_halves(halves, lines, half_line);
    }
  } else if (bits == 8) {
    std::memcpy(lines, words, kUnitWords * sizeof(Line));
  } else if (bits == 2) {
    for (size_t word = 0; word < kUnitWords; ++word) {
      for (size_t lane = 0; lane < kPanel; ++lane) lines[word / 4][lane] |= words[word][lane] << word % 4 * 2;
    }
  } else if (bits == 6) {
    store_six_bits(words, lines);
    store_six_bits(words + 4, lines + 3);
  } else {
    store_nibbles(words, lines);
    // Bit w of a byte in the fifth line is the fifth bit of that byte in word w.
    for (size_t word = 0; bits == 5 && word < kUnitWords; ++word) {
      for (size_t lane = 0; lane < kPanel; ++lane)
        lines[4][lane] |= (words[word][lane] >> 4 & kLowBits) << word;
    }
  }
}

void store_scales(const PlainStripe& plain, Scales scales, size_t groups, Line* lines) {
  switch (scales) {
    case Scales::kBf16:
    case Scales::kFp16:
      for (size_t group = 0; group < groups; ++group) store_halves(plain.scales[group], lines, group);
      return;
    case Scales::kFp16AndMinima:
      for (size_t group = 0; group < groups; ++group) {
        store_halves(plain.scales[group], lines, 2 * group);
        store_halves(plain.minima[group], lines, 2 * group + 1);
      }
      return;
    case Scales::kFp32AndZeros:
      store_bytes(plain.minima, groups, lines + groups);
      [[fallthrough]];
    case Scales::kFp32:
      std::memcpy(lines, plain.scales, groups * sizeof(Line));
      return;
    case Scales::kBytes:
      store_halves(plain.super_scales, lines, 0);
      store_bytes(plain.scales, groups, lines + 1);
      return;
    case Scales::kSixBitsAndMinima: {
      store_halves(plain.super_scales, lines, 0);
      store_halves(plain.super_minima, lines, 1);
      Line words[4] = {};
      store_bytes(plain.scales, groups, words);
      store_bytes(plain.minima, groups, words + 2);
      return store_six_bits(words, lines + 1);
    }
    case Scales::kNone:
      return;
  }
}

}  // namespace

void store_stripe(const PlainStripe& plain, Format format, StripeShape shape, Pair* stripe) {
  Line* const lines = reinterpret_cast<Line*>(stripe);
  // Some fields are gathered with `|=`, and an update packs over older weights.
  std::memset(lines, 0, shape.lines * sizeof(Line));
  store_scales(plain, format.scales, shape.groups, lines);
  const size_t unit_lines = traits_of(format.codes).bits;
  for (size_t unit = 0; unit < shape.units; ++unit) {
    store_unit(plain.codes + unit * kUnitWords, format.codes, lines + shape.scale_lines + unit * unit_lines);
  }
}

}  // namespace specphase
