// Turns bfloat16 weights into codes and scales, one output in each lane.
#pragma once

#include "quantized.h"

namespace specphase {
namespace {

// A block's scale puts its largest weight at minus one of these levels, whichever rounds the block best.
template <size_t kBits>
constexpr float kLevels[] = {128, 127, 126, 125};
template <>
constexpr float kLevels<4>[] = {8, 7, 7.3f, 7.7f, 8.3f, 8.7f};

// NaN, as from a block of zeros, takes the lowest level.
template <size_t kBits>
inline Floats clamp_to_levels(Floats values) {
  constexpr float kHalf = 1 << (kBits - 1);
  const Floats lowest = splat(-kHalf), highest = splat(kHalf - 1);
  values = values > lowest ? values : lowest;
  return values < highest ? values : highest;
}

template <size_t kBits>
Floats choose_scale(const Floats (&weights)[kBlockInputs]) {
  Floats largest{};
  for (const Floats weight : weights) {
    largest = magnitude_bits(weight) > magnitude_bits(largest) ? weight : largest;
  }
  Floats best = largest, least_error = splat(kInfinity);
  for (const float level : kLevels<kBits>) {
    const Floats scale = seconds((Pairs)(largest / -level) + 0x8000u), inverse = 1.f / scale;
    Floats errors[2] = {};  // Two chains hide the latency.
    UNROLLED for (size_t input = 0; input < kBlockInputs; ++input) {
      const Floats exact = weights[input] * inverse, rounder = splat(0x1.8p23f);
      const Floats error = exact - (clamp_to_levels<kBits>(exact) + rounder - rounder);
      errors[input % 2] = multiply_add(error, error, errors[input % 2]);
    }
    const Floats error = (errors[0] + errors[1]) / (level * level);
    // The first level stands if no error is finite.
    best = level == kLevels<kBits>[0] ? scale : error < least_error ? scale : best;
    least_error = error < least_error ? error : least_error;
  }
  return best;
}

template <size_t kBits>
void quantize_stripe(const Pair* source, Pair* stripe) {
  for (size_t lane = 0; lane < kPanel; lane += kLanes) {
    Pairs scales{};
    for (size_t block = 0; block < 2; ++block) {
      Floats weights[kBlockInputs];
      for (size_t input = 0; input < kBlockInputs; input += 2) {
        const Pairs pairs = load(source + (block * kBlockInputs + input) / 2 * kPanel + lane);
        weights[input] = firsts(pairs);
        weights[input + 1] = seconds(pairs);
      }
      const Floats scale = choose_scale<kBits>(weights), inverse = 1.f / scale;
      scales = scales >> 16 | (Pairs)scale;
      for (size_t line = 0; line < kBits; ++line) {
        Pairs codes{};
        UNROLLED for (size_t field = 0; field < kBlockInputs; field += kBits) {
          const Pairs level = nearest_integers(clamp_to_levels<kBits>(weights[field + line] * inverse));
          codes |= (level + (1u << (kBits - 1))) << field;
        }
        store(stripe + (1 + block * kBits + line) * kPanel + lane, codes);
      }
    }
    store(stripe + lane, scales);
  }
}

void quantize(const Pair* source, Format format, Pair* stripe) {
  (format == Format::kInt8 ? quantize_stripe<8> : quantize_stripe<4>)(source, stripe);
}

}  // namespace
}  // namespace specphase
