// These kernels work on one row of activations or logits.
#pragma once

#include "vectors.h"

namespace specphase {
namespace {

void add_norm(float* x, float* residual, const float* weight, size_t count, float eps) {
  Floats squares{};
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats sum = load_up_to(residual + i, count - i) + load_up_to(x + i, count - i);
    store_up_to(residual + i, count - i, sum);
    squares = multiply_add(sum, sum, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(count) + eps);
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats normal = load_up_to(residual + i, count - i) * scale;
    store_up_to(x + i, count - i, normal * load_up_to(weight + i, count - i));
  }
}

void silu_gate(float* x, size_t count) {
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats gate = load_up_to(x + i, count - i);
    store_up_to(x + i, count - i, gate / (1.f + exponential(-gate)) * load_up_to(x + count + i, count - i));
  }
}

// (1 + tanh(u)) / 2 is the logistic function of 2u.
void gelu_gate(float* x, size_t count) {
  for (size_t i = 0; i < count; i += kLanes) {
    const Floats gate = load_up_to(x + i, count - i);
    const Floats twice = 1.59576912f * gate * multiply_add(0.044715f * gate, gate, splat(1));
    store_up_to(x + i, count - i, gate / (1.f + exponential(-twice)) * load_up_to(x + count + i, count - i));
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
