// These vector helpers build on the including unit's `Floats` and `multiply_add`.
//
// Everything in this directory has internal linkage and uses no template of the standard library, so code
// that was compiled for a wide instruction set is never shared with another unit.
#pragma once

// Accumulator arrays only become registers when every loop over them is unrolled and inlined.
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace specphase {
namespace {

using Pairs = Pair __attribute__((vector_size(sizeof(Floats))));
using Ints = std::int32_t __attribute__((vector_size(sizeof(Floats))));
using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Floats))));
using Halves = std::uint16_t __attribute__((vector_size(sizeof(Floats) / 2)));  // Each lane has one.

using tuning::kStreams;
constexpr size_t kGroupOutputs = kStreams * kPanel;
constexpr size_t kLineBytes = kPanel * sizeof(Pair);
constexpr size_t kLanes = sizeof(Floats) / sizeof(float);
constexpr size_t kPanelVectors = kPanel / kLanes;
constexpr float kInfinity = __builtin_inff();

constexpr size_t lesser(size_t a, size_t b) { return a < b ? a : b; }
constexpr size_t greater(size_t a, size_t b) { return a < b ? b : a; }
constexpr size_t padded_to(size_t count, size_t step) { return (count + step - 1) / step * step; }
constexpr size_t whole_lines(size_t floats) { return padded_to(floats, kPanel); }

// GCC has a built-in for this only from version 11.
template <class To, class From>
inline To bit_cast(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

// The compiler must take the vector as both used and changed here, in a register.
template <class Vector>
ALWAYS_INLINE void hide(Vector& vector) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(vector));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(vector));
#else
  asm volatile("" : "+m"(vector));
#endif
}

inline Floats splat(float value) { return value - Floats{}; }

inline Floats load(const float* source) {
  Floats values;
  __builtin_memcpy(&values, source, sizeof values);
  return values;
}

inline Pairs load(const Pair* source) {
  Pairs pairs;
  __builtin_memcpy(&pairs, source, sizeof pairs);
  return pairs;
}

inline void store(float* destination, Floats values) {
  __builtin_memcpy(destination, &values, sizeof values);
}

inline void store(Pair* destination, Pairs pairs) { __builtin_memcpy(destination, &pairs, sizeof pairs); }

// A row's tail goes through the same vector arithmetic as the rest of it.
inline Floats load_up_to(const float* source, size_t count, float filler = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(source);
  float lanes[kLanes];
  for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? source[lane] : filler;
  return load(lanes);
}

inline void store_up_to(float* destination, size_t count, Floats values) {
  if (__builtin_expect(count >= kLanes, 1)) return store(destination, values);
  float lanes[kLanes];
  store(lanes, values);
  for (size_t lane = 0; lane < count; ++lane) destination[lane] = lanes[lane];
}

inline Floats firsts(Pairs pairs) { return (Floats)(pairs << 16); }
inline Floats seconds(Pairs pairs) { return (Floats)(pairs & 0xFFFF0000u); }

// The address may lie outside every allocation, hence the integer arithmetic.
ALWAYS_INLINE void prefetch(const Pair* base, std::uintptr_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes), 0,
                     tuning::kPrefetchLocality);
}

template <size_t kPanels>
ALWAYS_INLINE void prefetch_each(const Pair* const (&streams)[kPanels], std::uintptr_t& ahead,
                                 std::uintptr_t step) {
  UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) prefetch(streams[panel], ahead);
  ahead += step;
}

inline float sum_lanes(Floats values) {
  float sum = 0;
  UNROLLED for (size_t lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// Element i of a dot product goes to lane i mod kLanes.
inline Floats products_by_lane(const float* a, const float* b, size_t count) {
  Floats sums{};
  for (size_t i = 0; i < count; i += kLanes) {
    sums = multiply_add(load_up_to(a + i, count - i), load_up_to(b + i, count - i), sums);
  }
  return sums;
}

// exp(x) = 2^n * exp(r), with |r| <= ln(2) / 2. Saturates above 88, is zero below -87 and keeps NaN.
inline Floats exponential(Floats x) {
  x = x > 88.f ? splat(88.f) : x;
  const Floats rounder = splat(0x1.8p23f);  // Adding it leaves the nearest integer in the lowest bits.
  const Floats shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Floats n = shifted - rounder;
  Floats r = multiply_add(n, splat(-0.693145751953125f), x);  // ln(2) in two parts; this product is exact.
  r = multiply_add(n, splat(-1.42860682e-6f), r);
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  UNROLLED for (size_t term = 0; term < 7; ++term) series = multiply_add(series, r, splat(kTaylor[term]));
  const Floats power = (Floats)(((Pairs)shifted + 127u) << 23);
  return x < -87.f ? Floats{} : series * power;
}

// cap * tanh(x / cap)
inline Floats capped(Floats x, float cap) { return (1.f - 2.f / (exponential(x * (2 / cap)) + 1.f)) * cap; }

// factor * sigmoid(x)
inline Floats times_sigmoid(Floats factor, Floats x) { return factor / (1.f + exponential(-x)); }

ALWAYS_INLINE Floats activated(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kSigmoid:
      return times_sigmoid(splat(1), x);
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu:  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
      return times_sigmoid(x, 1.59576912f * x * multiply_add(0.044715f * x, x, splat(1)));
    default:
      return x;
  }
}

template <size_t kValue>
struct Count {
  static constexpr size_t value = kValue;
};

template <size_t kMost, class Body>
ALWAYS_INLINE void with_constant(size_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(Count<kMost>{});
}

// Rows are cut into register tiles of nearly equal size: a tile of one or two rows would wait on latency.
struct Tiling {
  explicit Tiling(size_t rows)
      : tiles((rows + kTile.rows - 1) / kTile.rows), least(rows / tiles), larger(rows % tiles) {}

  // Calls body(first row, Count<rows>).
  template <class Body>
  ALWAYS_INLINE void each(const Body& body) const {
    for (size_t tile = 0, first = 0; tile < tiles; ++tile) {
      const size_t rows = least + (tile < larger);
      with_constant<kTile.rows>(rows, [&](auto count) { body(first, count); });
      first += rows;
    }
  }

  size_t tiles, least, larger;
};

// A turn names the lines that a tile takes, and the bytes of each panel that it prefetches meanwhile.
struct Turn {
  size_t begin, end;
  std::uintptr_t prefetch_from, prefetch_step;
};

template <size_t kRows>
ALWAYS_INLINE void point_at_rows(Rows operands, size_t column, const float* (&rows)[kRows]) {
  UNROLLED for (size_t row = 0; row < kRows; ++row) {
    rows[row] = operands.data + row * operands.stride + column;
    asm("" : "+r"(rows[row]));  // Hides the stride, or GCC derives every row's address again for each line.
  }
}

// Gives the largest power of two, up to `most`, of items that the tile's accumulators can hold.
constexpr size_t fitting(size_t most, size_t accumulators_each) {
  while (most > 1 && most * accumulators_each > kTile.accumulators) most /= 2;
  return most;
}

}  // namespace
}  // namespace specphase
