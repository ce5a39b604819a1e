// Turns bfloat16 weights into codes and scales, one output in each lane. It needs no calibration text.
#pragma once

#include "operands.h"

namespace specphase {
namespace {

// This is one vector's lanes of a stripe.
struct Column {
  Floats weights[kStripeInputs];
  size_t groups, lane;
  PlainStripe& plain;
};

// NaN, as from a block of zeros, takes the lowest level.
inline Floats nearest_level(Floats values, float lowest, float highest) {
  const Floats rounder = splat(0x1.8p23f);
  values = values > lowest ? values : splat(lowest);
  return (values < highest ? values : splat(highest)) + rounder - rounder;
}

inline Floats larger_magnitude(Floats a, Floats b) { return magnitude_bits(a) > magnitude_bits(b) ? a : b; }

// Gives the bits of the nearest float16 that is no smaller in magnitude. NaN and overflow give infinity.
inline Pairs fp16_at_least(Floats values) {
  const Ints magnitudes = magnitude_bits(values), normal = ((magnitudes - (112 << 23) - 1) >> 13) + 1;
  const Ints subnormal = (Ints)nearest_integers((Floats)magnitudes * 0x1p24f + 0.5f);
  return (Pairs)(normal > 0x7C00 ? Ints{} + 0x7C00 : normal > 0x400 ? normal : subnormal);
}

inline Floats value_of_fp16(Pairs bits) { return from_fp16(__builtin_convertvector(bits, Halves)); }

// Stores the codes of one group, whose weights are to be scale * (code - bias) - minimum.
template <size_t kBits, size_t kInputs>
void store_codes(Column& column, size_t group, Floats scale, Floats minimum, float bias) {
  const Floats inverse = 1.f / scale;
  for (size_t first = group * kInputs; first < (group + 1) * kInputs; first += 4) {
    Pairs word{};
  UNROLLED for (size_t byte = 0; byte < 4; ++byte) {
      const Floats exact = (column.weights[first + byte] + minimum) * inverse;
      word |= nearest_integers(nearest_level(exact, -bias, (1 << kBits) - 1 - bias) + bias) << 8 * byte;
    }
    store(column.plain.codes[first / 4] + column.lane, word);
  }
}

// A symmetric scale puts the largest weight at minus one of these levels, whichever rounds the group best.
template <size_t kBits>
constexpr float kLevels[] = {128, 127, 126, 125};
template <>
constexpr float kLevels<6>[] = {32, 31, 30.4f, 31.5f, 32.4f, 29.8f};
template <>
constexpr float kLevels<4>[] = {8, 7, 7.3f, 7.7f, 8.3f, 8.7f};

// `storable` rounds a scale to one that the format can hold.
template <size_t kBits, size_t kInputs, class Storable>
Floats symmetric_scale(const Floats* weights, const Storable& storable) {
  constexpr float kHalf = 1 << (kBits - 1);
  Floats largest{};
  for (size_t input = 0; input < kInputs; ++input) largest = larger_magnitude(weights[input], largest);
  Floats best = largest, least_error = splat(kInfinity);
  for (const float level : kLevels<kBits>) {
    const Floats scale = storable(largest / -level), inverse = 1.f / scale, relative = scale / largest;
    Floats errors[2] = {};  // Two chains hide the latency.
    UNROLLED for (size_t input = 0; input < kInputs; ++input) {
      const Floats exact = weights[input] * inverse, error = exact - nearest_level(exact, -kHalf, kHalf - 1);
      errors[input % 2] = multiply_add(error, error, errors[input % 2]);
    }
    const Floats error = (errors[0] + errors[1]) * relative * relative;
    // The first level stands if no error is finite.
    best = level == kLevels<kBits>[0] ? scale : error < least_error ? scale : best;
    least_error = error < least_error ? error : least_error;
  }
  return best;
}

template <size_t kBits>
void quantize_with_bf16_scales(Column& column) {
  for (size_t group = 0; group < column.groups; ++group) {
    const auto to_bf16 = [](Floats scale) { return seconds((Pairs)scale + 0x8000u); };
    const Floats scale = symmetric_scale<kBits, kUnitInputs>(column.weights + group * kUnitInputs, to_bf16);
    store(column.plain.scales[group] + column.lane, (Pairs)scale >> 16);
    store_codes<kBits, kUnitInputs>(column, group, scale, Floats{}, 1 << (kBits - 1));
  }
}

void quantize_with_byte_scales(Column& column) {
  Floats largest{};
  for (size_t input = 0; input < column.groups * kSmallestGroup; ++input) {
    largest = larger_magnitude(column.weights[input], largest);
  }
  const Pairs super_bits = fp16_at_least(largest / (31 * 127));
  const Floats super_scale = value_of_fp16(super_bits);
  store(column.plain.super_scales + column.lane, super_bits);
  const auto factor_of = [&](Floats scale) { return nearest_level(scale / super_scale, -128, 127); };
  for (size_t group = 0; group < column.groups; ++group) {
    const Floats scale = symmetric_scale<6, kSmallestGroup>(
        column.weights + group * kSmallestGroup, [&](Floats exact) { return factor_of(exact) * super_scale; });
    store(column.plain.scales[group] + column.lane, nearest_integers(factor_of(scale)));
    store_codes<6, kSmallestGroup>(column, group, scale, Floats{}, 32);
  }
}

// A line gives weight = scale * code - minimum, and has this sum of squared errors.
struct Line {
  Floats scale, minimum, error;

  void take_if_better(const Line& other) {
    const Ints is_better = other.error < error;
    *this = {is_better ? other.scale : scale, is_better ? other.minimum : minimum, is_better ? other.error : error};
  }
};

// Rounds a unit's weights to the codes of one line. Gives its error, or with kRefit the best line for those codes.
template <size_t kBits, bool kRefit>
Line try_line(const Floats* weights, Floats scale, Floats minimum) {
  const Floats inverse = 1.f / scale, offset = minimum * inverse;
  Floats codes{}, squared_codes{}, errors{}, coded_errors{}, squared_errors{};
  UNROLLED for (size_t input = 0; input < kUnitInputs; ++input) {
    const Floats code = nearest_level(multiply_add(weights[input], inverse, offset), 0, (1 << kBits) - 1);
    const Floats error = weights[input] + minimum - scale * code;
    squared_errors = multiply_add(error, error, squared_errors);
    if (!kRefit) continue;
    codes += code;
    errors += error;
    squared_codes = multiply_add(code, code, squared_codes);
    coded_errors = multiply_add(code, error, coded_errors);
  }
  if (!kRefit) return {scale, minimum, squared_errors};
  // This is the regression of the errors on the codes.
  const Floats slope = (float{kUnitInputs} * coded_errors - codes * errors) / (float{kUnitInputs} * squared_codes - codes * codes);
  const Floats intercept = (errors - slope * codes) / float{kUnitInputs};
  const Floats error = squared_errors - slope * coded_errors - intercept * errors;
  return {scale + slope, minimum - intercept, minimum >= intercept ? error : splat(kInfinity)};
}

// The range starts at zero or below, since a stored minimum is never negative.
template <size_t kBits>
Line best_line(const Floats* weights) {
  Floats lowest{}, highest = weights[0], poison{};
  for (size_t input = 0; input < kUnitInputs; ++input) {
    lowest = weights[input] < lowest ? weights[input] : lowest;
    highest = weights[input] > highest ? weights[input] : highest;
    poison += weights[input] * 0.f;  // A weight that is not finite must reach the scale.
  }
  constexpr float kTop = (1 << kBits) - 1;
  Line best = try_line<kBits, false>(weights, (highest - lowest) / kTop + poison, -lowest);
  // Each end of the range may lie this many steps beyond the outermost code.
  constexpr float kOverhangs[] = {-0.3f, 0.f, 0.3f, 0.6f};
  for (const float below : kOverhangs) {
    for (const float above : kOverhangs) {
      const Floats scale = (highest - lowest) / (kTop + below + above);
      best.take_if_better(try_line<kBits, true>(weights, scale, -lowest - below * scale));
    }
  }
  return best;
}

template <size_t kBits>
void quantize_with_minima(Column& column) {
  Line lines[kStripeInputs / kUnitInputs];
  Floats largest_scale{}, largest_minimum{};
  for (size_t group = 0; group < column.groups; ++group) {
    lines[group] = best_line<kBits>(column.weights + group * kUnitInputs);
    largest_scale = larger_magnitude(lines[group].scale, largest_scale);
    largest_minimum = larger_magnitude(lines[group].minimum, largest_minimum);
  }
  const Pairs scale_bits = fp16_at_least(largest_scale / 63), minimum_bits = fp16_at_least(largest_minimum / 63);
  store(column.plain.super_scales + column.lane, scale_bits);
  store(column.plain.super_minima + column.lane, minimum_bits);
  const Floats super_scale = value_of_fp16(scale_bits), super_minimum = value_of_fp16(minimum_bits);
  const auto factor = [](Floats value, Floats super, float shift = 0) {
    return nearest_level(value / super + shift, 0, 63);
  };
  for (size_t group = 0; group < column.groups; ++group) {
    // The scale and the minimum may each be rounded down or up.
    Line best{{}, {}, splat(kInfinity)};
    constexpr float kShifts[] = {-0.5f, 0.5f};
    for (const float scale_shift : kShifts) {
      for (const float minimum_shift : kShifts) {
        best.take_if_better(try_line<kBits, false>(
            column.weights + group * kUnitInputs, super_scale * factor(lines[group].scale, super_scale, scale_shift),
            super_minimum * factor(lines[group].minimum, super_minimum, minimum_shift)));
      }
    }
    store(column.plain.scales[group] + column.lane, nearest_integers(factor(best.scale, super_scale)));
    store(column.plain.minima[group] + column.lane, nearest_integers(factor(best.minimum, super_minimum)));
    store_codes<kBits, kUnitInputs>(column, group, best.scale, best.minimum, 0);
  }
}

void quantize(const Pair* source, Format format, size_t groups, PlainStripe& plain) {
  Column column{{}, groups, 0, plain};
  for (; column.lane < kPanel; column.lane += kLanes) {
    for (size_t input = 0; input < groups * format.group; input += 2) {
      const Pairs pairs = load(source + input / 2 * kPanel + column.lane);
      column.weights[input] = firsts(pairs);
      column.weights[input + 1] = seconds(pairs);
    }
    switch (format.codes) {
      case Codes::kInt4: quantize_with_bf16_scales<4>(column); break;
      case Codes::kInt8: quantize_with_bf16_scales<8>(column); break;
      case Codes::kInt6: quantize_with_byte_scales(column); break;
      case Codes::kUint4: quantize_with_minima<4>(column); break;
      default: quantize_with_minima<5>(column);
    }
  }
}

}  // namespace
}  // namespace specphase
