#include "ggml_types.h"

#include <cstring>
#include <stdexcept>

namespace specphase {
namespace {

using Bytes = const std::uint8_t*;

constexpr Pair kLowNibbles = 0x0F0F0F0F, kLowBits = 0x01010101;

Pair word_at(Bytes bytes, size_t index = 0) {
  Pair word;
  std::memcpy(&word, bytes + 4 * index, sizeof word);
  return word;
}

Pair half_at(Bytes bytes) { return bytes[0] | Pair{bytes[1]} << 8; }

// Sixteen bytes hold a unit's first inputs in their low nibbles, and the rest in their high ones. Bit i of
// `fifth_bits` belongs to input i.
void read_nibbles(Bytes bytes, size_t unit, size_t lane, PlainStripe& plain, Pair fifth_bits = 0) {
  for (size_t word = 0; word < kUnitWords; ++word) {
    const Pair spread = (fifth_bits >> 4 * word & 0xF) * 0x00204081 & kLowBits;  // Bit i moves to byte i.
    const Pair nibbles = word_at(bytes, word % 4) >> word / 4 * 4 & kLowNibbles;
    plain.codes[unit * kUnitWords + word][lane] = nibbles | spread << 4;
  }
}

// A block has a float16 scale, perhaps a float16 that is added, perhaps fifth bits, and then nibbles.
template <bool kHasOffset, bool kHasFifthBits>
void read_small_block(Bytes block, size_t unit, size_t lane, PlainStripe& plain) {
  plain.scales[unit][lane] = half_at(block);
  if (kHasOffset) plain.minima[unit][lane] = half_at(block + 2) ^ 0x8000;
  const Bytes rest = block + 2 + 2 * kHasOffset;
  read_nibbles(rest + 4 * kHasFifthBits, unit, lane, plain, kHasFifthBits ? word_at(rest) : 0);
}

void read_q8_0(Bytes block, size_t unit, size_t lane, PlainStripe& plain) {
  plain.scales[unit][lane] = half_at(block);
  for (size_t word = 0; word < kUnitWords; ++word) {
    plain.codes[unit * kUnitWords + word][lane] = word_at(block + 2, word) ^ 0x80808080;
  }
}

// The scale is 2^(exponent - 127), halved for the doubled levels. The two smallest are subnormal.
void read_mxfp4(Bytes block, size_t unit, size_t lane, PlainStripe& plain) {
  const Pair exponent = block[0];
  plain.scales[unit][lane] = exponent < 2 ? 0x20 << exponent : (exponent - 1) << 7;
  read_nibbles(block + 1, unit, lane, plain);
}

// Each 32 bytes of nibbles hold two units, and byte i of the fifth bits has one bit for each unit's input i.
template <bool kHasFifthBits>
void read_k_block(Bytes block, size_t, size_t lane, PlainStripe& plain) {
  plain.super_scales[lane] = half_at(block);
  plain.super_minima[lane] = half_at(block + 2);
  const Bytes factors = block + 4, fifth_bits = block + 16, nibbles = fifth_bits + 32 * kHasFifthBits;
  for (size_t i = 0; i < 4; ++i) {
    plain.scales[i][lane] = factors[i] & 0x3F;
    plain.minima[i][lane] = factors[4 + i] & 0x3F;
    plain.scales[4 + i][lane] = (factors[8 + i] & 0xF) | (factors[i] >> 6 << 4);
    plain.minima[4 + i][lane] = (factors[8 + i] >> 4) | (factors[4 + i] >> 6 << 4);
  }
  for (size_t unit = 0; unit < 8; ++unit) {
    for (size_t word = 0; word < kUnitWords; ++word) {
      const Pair low = word_at(nibbles + unit / 2 * 32, word) >> unit % 2 * 4 & kLowNibbles;
      const Pair high = kHasFifthBits ? word_at(fifth_bits, word) >> unit & kLowBits : 0;
      plain.codes[unit * kUnitWords + word][lane] = low | high << 4;
    }
  }
}

// Each half of the block has 64 bytes of nibbles and 32 of bit pairs, for its four units.
void read_q6_k(Bytes block, size_t, size_t lane, PlainStripe& plain) {
  plain.super_scales[lane] = half_at(block + 208);
  for (size_t group = 0; group < 16; ++group) plain.scales[group][lane] = block[192 + group];
  for (size_t unit = 0; unit < 8; ++unit) {
    const Bytes nibbles = block + unit / 4 * 64 + unit % 2 * 32, bit_pairs = block + 128 + unit / 4 * 32;
    for (size_t word = 0; word < kUnitWords; ++word) {
      const Pair low = word_at(nibbles, word) >> unit % 4 / 2 * 4 & kLowNibbles;
      const Pair high = word_at(bit_pairs, word) >> unit % 4 * 2 & 0x03030303;
      plain.codes[unit * kUnitWords + word][lane] = low | high << 4;
    }
  }
}

// A unit's six-bit scale is stored plus 32, as a bit pair and a nibble.
void read_iq4_xs(Bytes block, size_t, size_t lane, PlainStripe& plain) {
  plain.super_scales[lane] = half_at(block);
  for (size_t unit = 0; unit < 8; ++unit) {
    const Pair high = half_at(block + 2) >> 2 * unit & 3, low = word_at(block + 4) >> 4 * unit & 0xF;
    plain.scales[unit][lane] = (high << 4 | low) - 32;
    read_nibbles(block + 8 + 16 * unit, unit, lane, plain);
  }
}

}  // namespace

const std::vector<GgmlType>& ggml_types() {
  static const std::vector<GgmlType> types{
      {"Q4_0", {Codes::kInt4, Scales::kFp16, 32}, 32, 18, read_small_block<false, false>},
      {"Q4_1", {Codes::kUint4, Scales::kFp16AndMinima, 32}, 32, 20, read_small_block<true, false>},
      {"Q5_0", {Codes::kInt5, Scales::kFp16, 32}, 32, 22, read_small_block<false, true>},
      {"Q5_1", {Codes::kUint5, Scales::kFp16AndMinima, 32}, 32, 24, read_small_block<true, true>},
      {"Q8_0", {Codes::kInt8, Scales::kFp16, 32}, 32, 34, read_q8_0},
      {"Q4_K", {Codes::kUint4, Scales::kSixBitsAndMinima, 32}, 256, 144, read_k_block<false>},
      {"Q5_K", {Codes::kUint5, Scales::kSixBitsAndMinima, 32}, 256, 176, read_k_block<true>},
      {"Q6_K", {Codes::kInt6, Scales::kBytes, 16}, 256, 210, read_q6_k},
      {"IQ4_NL", {Codes::kIq4, Scales::kFp16, 32}, 32, 18, read_small_block<false, false>},
      {"IQ4_XS", {Codes::kIq4, Scales::kBytes, 32}, 256, 136, read_iq4_xs},
      {"MXFP4", {Codes::kFp4, Scales::kBf16, 32}, 32, 17, read_mxfp4},
  };
  return types;
}

const GgmlType& ggml_type(const std::string& name) {
  for (const GgmlType& type : ggml_types()) {
    if (name == type.name) return type;
  }
  throw std::invalid_argument("no format holds the type " + name);
}

}  // namespace specphase
