// These kernels work on one row of activations or logits.
#pragma once

#include "vectors.h"

namespace specphase {
namespace {

// `squares` holds the sums of the source's squares.
inline void scale_to_norm(const float* source, Floats squares, const float* weight, size_t count, float eps,
                          float* x) {
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(count) + eps);
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats normal = load_up_to(source + i, count - i) * scale;
    store_up_to(x + i, count - i, normal * load_up_to(weight + i, count - i));
  }
}

void add_norm(float* x, float* residual, const float* weight, size_t count, float eps) {
  Floats squares{};
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats sum = load_up_to(residual + i, count - i) + load_up_to(x + i, count - i);
    store_up_to(residual + i, count - i, sum);
    squares = multiply_add(sum, sum, squares);
  }
  scale_to_norm(residual, squares, weight, count, eps, x);
}

void norm(float* x, const float* weight, size_t count, float eps) {
  scale_to_norm(x, products_by_lane(x, x, count), weight, count, eps, x);
}

void gate(Activation activation, const float* gates, const float* values, size_t count, float* output) {
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats factor = activated(activation, load_up_to(gates + i, count - i));
    store_up_to(output + i, count - i, factor * load_up_to(values + i, count - i));
  }
}

// These comparisons let NaN through.
void clamped_gate(float* x, size_t count, float alpha, float limit) {
  for (size_t i = 0; i < count; i += kLanes) {
    Floats gates = load_up_to(x + i, count - i), values = load_up_to(x + count + i, count - i);
    gates = gates > limit ? splat(limit) : gates;
    values = values > limit ? splat(limit) : values < -limit ? splat(-limit) : values;
    store_up_to(x + i, count - i, times_sigmoid(gates, alpha * gates) * (values + 1.f));
  }
}

void soft_cap(float* x, size_t count, float cap) {
  for (size_t i = 0; i < count; i += kLanes) {
    store_up_to(x + i, count - i, capped(load_up_to(x + i, count - i), cap));
  }
}

float maximum(const float* values, size_t count) {
  Floats tops = splat(-kInfinity);
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats next = load_up_to(values + i, count - i, -kInfinity);
    tops = next > tops ? next : tops;
  }
  float top = -kInfinity;
  UNROLLED for (size_t lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  return top;
}

void shift_and_top(float* values, size_t count, float shift, float* tops) {
  for (size_t first = 0; first < count; first += kPanel) {
    Floats top = splat(-kInfinity);
    for (size_t i = first; i < lesser(first + kPanel, count); i += kLanes) {
      const Floats shifted = load_up_to(values + i, count - i, -kInfinity) + shift;
      store_up_to(values + i, count - i, shifted);
      top = shifted > top ? shifted : top;
    }
    float best = top[0];
    UNROLLED for (size_t lane = 1; lane < kLanes; ++lane) best = top[lane] > best ? top[lane] : best;
    tops[first / kPanel] = best;
  }
}

double sum_exp(const float* values, size_t count, float shift) {
  // In one float sum, a vocabulary's long tail would be rounded away against its best token.
  constexpr size_t kBlock = 32 * kLanes;
  double total = 0;
  for (size_t begin = 0; begin < count; begin += kBlock) {
    Floats sums{};
    for (size_t i = begin; i < lesser(begin + kBlock, count); i += kLanes) {
      sums += exponential(load_up_to(values + i, count - i, -kInfinity) - shift);
    }
    total += sum_lanes(sums);
  }
  return total;
}

size_t find_above(const float* values, size_t begin, size_t end, float bar) {
  while (begin + kLanes <= end && !any_above(load(values + begin), splat(bar))) begin += kLanes;
  while (begin < end && !(values[begin] > bar)) ++begin;
  return begin;
}

void temper(const float* logits, size_t count, float temperature, float floor, float* scores) {
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats score = load_up_to(logits + i, count - i) / temperature;
    store_up_to(scores + i, count - i, score >= floor ? score : splat(-kInfinity));
  }
}

// This is the hash of executor/backends/gumbel.py.
void draw(std::uint64_t key, const float* scores, size_t count, float* uniforms, float* ceilings) {
  const auto low = static_cast<std::uint32_t>(key), high = static_cast<std::uint32_t>(key >> 32);
  Pairs tokens{};
  for (size_t lane = 0; lane < kLanes; ++lane) tokens[lane] = static_cast<std::uint32_t>(lane);
  for (size_t i = 0; i < count; i += kLanes, tokens += static_cast<std::uint32_t>(kLanes)) {
    Pairs bits = tokens * 0x9E3779B1u + low;
    bits = (bits ^ (bits >> 16)) * 0x7FEB352Du + high;
    bits = (bits ^ (bits >> 15)) * 0x846CA68Bu;
    bits = (bits ^ (bits >> 16)) & 0x7FFFFFFFu;
    Floats uniform = (__builtin_convertvector((Ints)bits, Floats) + 0.5f) * 0x1p-31f;
    uniform = uniform < 1.f ? uniform : splat(1 - 0x1p-24f);
    store_up_to(uniforms + i, count - i, uniform);
    // The noise is -log(-log(1 - u)) <= -log(u), and u's exponent bounds that. The margin covers rounding.
    const Floats halvings = __builtin_convertvector(127 - ((Ints)uniform >> 23), Floats);
    const Floats most_noise = multiply_add(halvings, splat(0.69314718f), splat(1e-3f));
    store_up_to(ceilings + i, count - i, load_up_to(scores + i, count - i) + most_noise);
  }
}

}  // namespace
}  // namespace specphase
