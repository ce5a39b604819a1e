#include "cheap_head.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "matrix.h"
#include "packing.h"
#include "tuning.h"

namespace specphase {
namespace {

constexpr Format kCoarse{Codes::kInt2, Scales::kBf16, kStripeInputs};
// One panel in kRescoredShare is scored again. A larger vocabulary has no more likely tokens, hence the
// limit.
constexpr size_t kRescoredShare = 16, kMostRescored = 256;
constexpr size_t kMeanSamples = 1024, kSliceRows = 1024;

std::vector<float> mean_row(const Kernels& kernels, const Matrix& matrix) {
  const size_t stride = divide_up(matrix.outputs, kMeanSamples), samples = divide_up(matrix.outputs, stride);
  std::vector<float> mean(matrix.inputs), row(matrix.inputs);
  for (size_t output = 0; output < matrix.outputs; output += stride) {
    kernels.decode(matrix, output, row.data());
    for (size_t input = 0; input < matrix.inputs; ++input) mean[input] += row[input] / samples;
  }
  return mean;
}

// For normally distributed weights, the best step between four levels is about their root mean square.
Pair round_to_two_bits(const float* weights, size_t count, std::uint8_t* codes) {
  const float step = std::sqrt(std::inner_product(weights, weights + count, weights, 0.f) / count);
  for (size_t i = 0; i < count; ++i) codes[i] = (weights[i] > -step) + (weights[i] > 0) + (weights[i] > step);
  const float scale = step / 2;
  Pair bits;
  __builtin_memcpy(&bits, &scale, sizeof bits);
  return (bits + 0x8000) >> 16;
}

}  // namespace

CheapHead make_cheap_head(Context& context, Arena& arena, const Matrix& exact) {
  const auto held = context.pool.lock();
  const size_t inputs = exact.inputs, groups = divide_up(inputs, kCoarse.group);
  CheapHead head{exact, allocate_matrix(arena, exact.outputs, inputs, kCoarse, 1),
                 mean_row(context.kernels, exact)};
  std::vector<std::uint8_t> codes(kSliceRows * inputs);
  std::vector<Pair> scales(kSliceRows * groups);
  const Rows scratch = context.thread_scratch(inputs);
  for (size_t first = 0; first < exact.outputs; first += kSliceRows) {
    const size_t rows = std::min(kSliceRows, exact.outputs - first);
    context.pool.each(rows, [&](size_t row, size_t thread) {
      float* const weights = row_of(scratch, thread);
      context.kernels.decode(exact, first + row, weights);
      std::transform(weights, weights + inputs, head.mean.begin(), weights, std::minus());
      for (size_t input = 0; input < inputs; input += kCoarse.group) {
        scales[row * groups + input / kCoarse.group] = round_to_two_bits(
            weights + input, std::min(kCoarse.group, inputs - input), &codes[row * inputs + input]);
      }
    });
    pack_codes(context, head.coarse, first, {codes.data(), rows, inputs}, {scales.data(), rows, groups}, {});
  }
  return head;
}

void apply_cheap_head(Context& context, const CheapHead& head, Rows x, Rows operands, size_t rows,
                      Rows logits) {
  multiply_rows(context, {{&head.coarse, 0, rows, 0}}, operands, logits);
  const Matrix& exact = head.exact;
  const size_t panels = divide_up(exact.outputs, kPanel);
  const size_t tasks =
      divide_up(std::min(divide_up(panels, kRescoredShare), kMostRescored), tuning::kStreams);
  const size_t chosen = tasks * tuning::kStreams;
  std::vector<size_t> rankings(rows * panels);
  std::vector<float> tops(rows * panels);
  context.pool.each(rows, [&](size_t row, size_t) {
    const float* const state = row_of(x, row);
    float *const scores = row_of(logits, row), *const top = &tops[row * panels];
    const float shift = std::inner_product(head.mean.begin(), head.mean.end(), state, 0.f);
    context.kernels.shift_and_top(scores, exact.outputs, shift, top);
    size_t* const ranking = &rankings[row * panels];
    std::iota(ranking, ranking + panels, 0);
    std::nth_element(ranking, ranking + chosen - 1, ranking + panels,
                     [&](size_t a, size_t b) { return top[a] > top[b]; });
    std::sort(ranking, ranking + chosen);
    context.kernels.encode(state, exact.inputs, exact.format.codes, row_of(operands, row));
  });
  context.pool.each(rows * tasks, [&](size_t task, size_t) {
    const size_t row = task / tasks;
    // Neighbouring panels stay in one stream, whose prefetches they then share.
    size_t own[tuning::kStreams];
    for (size_t stream = 0; stream < tuning::kStreams; ++stream) {
      own[stream] = rankings[row * panels + stream * tasks + task % tasks];
    }
    context.kernels.multiply(exact, own, {row_of(operands, row), 0}, 1, {row_of(logits, row), 0});
  });
}

}  // namespace specphase
