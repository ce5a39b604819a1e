// These functions read back what stripes.cpp packed, one output in each lane.
#pragma once

#include "vectors.h"

namespace specphase {
namespace {

constexpr Pair kLowNibbles = 0x0F0F0F0F;

inline Halves load_halves(const Pair* lines, size_t half_line, size_t lane) {
  Halves halves;
  __builtin_memcpy(&halves, reinterpret_cast<const char*>(lines) + 2 * (half_line * kPanel + lane),
                   sizeof halves);
  return halves;
}

// In these, `lines` points at the vector's first lane.
ALWAYS_INLINE Pairs six_bit_word(const Pair* lines, size_t word) {
  if (word < 3) return load(lines + word * kPanel) & 0x3F3F3F3Fu;
  return (load(lines) >> 6 & 0x03030303u) | (load(lines + kPanel) >> 4 & 0x0C0C0C0Cu) |
         (load(lines + 2 * kPanel) >> 2 & 0x30303030u);
}

// Gives the levels of a unit's inputs 4 * word to 4 * word + 3, a byte each.
template <Codes kCodes>
ALWAYS_INLINE Pairs levels_of(const Pair* lines, size_t word) {
  constexpr size_t kBits = traits_of(kCodes).bits;
  if constexpr (kBits == 8) return load(lines + word * kPanel);
  if constexpr (kBits == 6) return six_bit_word(lines + word / 4 * 3 * kPanel, word % 4);
  if constexpr (kBits == 2) {
    const Pairs codes = load(lines + word / 4 * kPanel);
    return (word % 4 ? codes >> (word % 4 * 2 - 1) : codes << 1) & 0x06060606u;
  }
  const Pairs nibbles = load(lines + word % 4 * kPanel) >> word / 4 * 4 & kLowNibbles;
  if constexpr (kBits == 5) {
    const Pairs fifth_bits = load(lines + 4 * kPanel);
    return nibbles | ((word < 4 ? fifth_bits << (4 - word) : fifth_bits >> (word - 4)) & 0x10101010u);
  }
  if constexpr (kCodes == Codes::kFp4) return look_up(kFp4Levels, nibbles);
  if constexpr (kCodes == Codes::kIq4) return look_up(kIq4Levels, nibbles);
  return nibbles;
}

// An FP8 code, moved into a float16, keeps its sign and its subnormals and is this much too small.
constexpr float kFp8Shortfall = 256;

ALWAYS_INLINE Floats fp8_input(const Pair* unit, size_t input, size_t lane) {
  using SignedHalves = std::int16_t __attribute__((vector_size(sizeof(Halves))));
  const Halves both = load_halves(unit, input / 2, lane);
  return from_fp16((Halves)((SignedHalves)(input % 2 ? both : both << 8) >> 1) & 0xBF80);
}

struct GroupScales {
  float scales[kPanel], minima[kPanel];
};

inline Floats unsigned_byte(Pairs words, size_t byte) {
  return __builtin_convertvector((Ints)(words >> 8 * byte & 0xFFu), Floats);
}

inline Floats signed_byte(Pairs words, size_t byte) {
  return __builtin_convertvector((Ints)(words << (24 - 8 * byte)) >> 24, Floats);
}

// Widens the scales at the start of a stripe. It may fill up to three groups more than `groups`.
ALWAYS_INLINE void widen_scales(const Pair* stripe, Scales kind, size_t groups, GroupScales* wide) {
  UNROLLED for (size_t lane = 0; lane < kPanel; lane += kLanes) {
    const Pair* const lines = stripe + lane;
    const auto fp16 = [&](size_t half_line) { return from_fp16(load_halves(stripe, half_line, lane)); };
    const auto fill = [&](const auto& scale_of) {
      for (size_t group = 0; group < groups; ++group) store(wide[group].scales + lane, scale_of(group));
    };
    switch (kind) {
      case Scales::kBf16:
        fill([&](size_t group) { return firsts(__builtin_convertvector(load_halves(stripe, group, lane), Pairs)); });
        break;
      case Scales::kFp16:
        fill(fp16);
        break;
      case Scales::kFp16AndMinima:
        for (size_t group = 0; group < groups; ++group) {
          store(wide[group].scales + lane, fp16(2 * group));
          store(wide[group].minima + lane, fp16(2 * group + 1));
        }
        break;
      case Scales::kFp32:
        fill([&](size_t group) { return (Floats)load(lines + group * kPanel); });
        break;
      case Scales::kFp32AndZeros:
        for (size_t group = 0; group < groups; ++group) {
          const Floats scale = (Floats)load(lines + group * kPanel);
          const Floats zero = unsigned_byte(load(lines + (groups + group / 4) * kPanel), group % 4);
          store(wide[group].scales + lane, scale);
          store(wide[group].minima + lane, scale * zero);
        }
        break;
      case Scales::kBytes: {
        const Floats super_scale = fp16(0);
        for (size_t group = 0; group < groups; group += 4) {
          const Pairs words = load(lines + (1 + group / 4) * kPanel);
          UNROLLED for (size_t byte = 0; byte < 4; ++byte) {
            store(wide[group + byte].scales + lane, super_scale * signed_byte(words, byte));
          }
        }
        break;
      }
      case Scales::kSixBitsAndMinima: {
        const Floats super_scale = fp16(0), super_minimum = fp16(1);
        UNROLLED for (size_t word = 0; word < 2; ++word) {
          const Pairs scales = six_bit_word(lines + kPanel, word), minima = six_bit_word(lines + kPanel, 2 + word);
          UNROLLED for (size_t byte = 0; byte < 4; ++byte) {
            store(wide[4 * word + byte].scales + lane, super_scale * unsigned_byte(scales, byte));
            store(wide[4 * word + byte].minima + lane, super_minimum * unsigned_byte(minima, byte));
          }
        }
        break;
      }
      case Scales::kNone:
        break;
    }
  }
}

template <Codes kCodes>
struct Kind {
  static constexpr Codes value = kCodes;
};

// Calls body(Kind<codes>).
template <class Body>
ALWAYS_INLINE void with_codes(Codes codes, const Body& body) {
  switch (codes) {
    case Codes::kBf16: return body(Kind<Codes::kBf16>{});
    case Codes::kFp8: return body(Kind<Codes::kFp8>{});
    case Codes::kInt2:
      return body(Kind<Codes::kInt2>{});
    case Codes::kInt4: return body(Kind<Codes::kInt4>{});
    case Codes::kUint4: return body(Kind<Codes::kUint4>{});
    case Codes::kInt5: return body(Kind<Codes::kInt5>{});
    case Codes::kUint5: return body(Kind<Codes::kUint5>{});
    case Codes::kInt6: return body(Kind<Codes::kInt6>{});
    case Codes::kInt8: return body(Kind<Codes::kInt8>{});
    case Codes::kUint8: return body(Kind<Codes::kUint8>{});
    case Codes::kFp4: return body(Kind<Codes::kFp4>{});
    case Codes::kIq4: return body(Kind<Codes::kIq4>{});
  }
}

// Gives one lane's weights for the four inputs of a unit's word.
template <Codes kCodes>
ALWAYS_INLINE void decode_word(const Pair* unit, size_t word, size_t lane, const GroupScales& group, float* weights) {
  constexpr CodeTraits kTraits = traits_of(kCodes);
  const size_t first = lane / kLanes * kLanes;
  const float scale = group.scales[lane], minimum = kTraits.has_minima ? group.minima[lane] : 0;
  if constexpr (kCodes == Codes::kFp8) {
    for (size_t i = 0; i < 4; ++i) weights[i] = fp8_input(unit, 4 * word + i, first)[lane - first] * kFp8Shortfall * scale;
  } else {
    const Pair levels = levels_of<kCodes>(unit + first, word)[lane - first];
    constexpr int kBias = kTraits.has_minima ? 0 : kTraits.bias;
    UNROLLED for (size_t i = 0; i < 4; ++i) weights[i] = scale * (static_cast<int>(levels >> 8 * i & 0xFF) - kBias) - minimum;
  }
}

void decode(const Matrix& matrix, size_t output, float* row) {
  const Pair* stripe = matrix.panels + output / kPanel * matrix.lines * kPanel;
  const size_t lane = output % kPanel;
  with_codes(matrix.format.codes, [&](auto kind) {
    constexpr Codes kCodes = decltype(kind)::value;
    if constexpr (kCodes == Codes::kBf16) {
      for (size_t input = 0; input < matrix.inputs; ++input) {
        row[input] = bit_cast<float>(stripe[input / 2 * kPanel + lane] >> input % 2 * 16 << 16);
      }
    } else {
      const size_t group_shift = __builtin_ctzll(matrix.format.group);
      for (size_t first = 0; first < matrix.inputs; first += kStripeInputs) {
        const StripeShape shape = stripe_shape(matrix.format, matrix.inputs - first);
        GroupScales groups[kMostGroups];
        widen_scales(stripe, matrix.format.scales, shape.groups, groups);
        float weights[kStripeInputs];
        for (size_t word = 0; word < shape.units * kUnitWords; ++word) {
          const Pair* unit = stripe + (shape.scale_lines + word / kUnitWords * traits_of(kCodes).bits) * kPanel;
          decode_word<kCodes>(unit, word % kUnitWords, lane, groups[4 * word >> group_shift], weights + 4 * word);
        }
        const size_t count = lesser(kStripeInputs, matrix.inputs - first);
        for (size_t i = 0; i < count; ++i) row[first + i] = weights[i] * matrix.factor;
        stripe += shape.lines * kPanel;
      }
    }
  });
}

}  // namespace
}  // namespace specphase
