#include "matrix.h"

#include <algorithm>

#include "require.h"
#include "tuning.h"

namespace specphase {
namespace {

void check_format(Format format) {
  const CodeTraits traits = traits_of(format.codes);
  const bool has_minima = format.scales == Scales::kFp16AndMinima || format.scales == Scales::kFp32AndZeros ||
                          format.scales == Scales::kSixBitsAndMinima;
  require(
      (format.codes == Codes::kBf16) == (format.scales == Scales::kNone) && has_minima == traits.has_minima,
      "these codes do not go with these scales");
  require(format.group >= traits.block && kStripeInputs % format.group == 0 &&
              (format.scales != Scales::kSixBitsAndMinima || format.group == kUnitInputs),
          "these codes and scales do not take groups of that size");
}

size_t panel_lines(size_t inputs, Format format) {
  if (format.codes == Codes::kBf16) return divide_up(inputs, 2);
  const size_t whole = (inputs - 1) / kStripeInputs;
  return whole * stripe_shape(format, kStripeInputs).lines +
         stripe_shape(format, inputs - whole * kStripeInputs).lines;
}

}  // namespace

Matrix allocate_matrix(Arena& arena, size_t outputs, size_t inputs, Format format, float factor) {
  require(outputs > 0 && inputs > 0 && outputs <= INT32_MAX && inputs <= INT32_MAX,
          "a matrix needs from 1 to 2^31 - 1 outputs and inputs");
  check_format(format);
  const size_t groups = divide_up(outputs, tuning::kStreams * kPanel);
  const size_t lines = panel_lines(inputs, format);
  void* panels = arena.take(checked_product(groups * tuning::kStreams * kPanel * sizeof(Pair), lines));
  return {static_cast<Pair*>(panels), outputs, inputs, groups, lines, format, factor};
}

size_t bytes_of(const Matrix& matrix) {
  return matrix.groups * tuning::kStreams * matrix.lines * kPanel * sizeof(Pair);
}

Pair* panel_of(const Matrix& matrix, size_t output) {
  return matrix.panels + output / kPanel * matrix.lines * kPanel;
}

void multiply_rows(Context& context, const std::vector<Product>& products, Rows operands, Rows outputs) {
  std::vector<Product> blocks;
  std::vector<size_t> first_tasks{0};  // Each block has a task for each group of its matrix.
  for (const auto& [matrix, begin, end, column] : products) {
    // Blocks are of equal size: a short last one would read all the weights again for little work.
    const size_t rows = end - begin, count = divide_up(rows, tuning::kBlockRows);
    for (size_t block = 0; block < count; ++block) {
      blocks.push_back({matrix, begin + rows * block / count, begin + rows * (block + 1) / count, column});
      first_tasks.push_back(first_tasks.back() + matrix->groups);
    }
  }
  context.pool.each(first_tasks.back(), [&](size_t task, size_t) {
    const auto first = std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - 1;
    const auto& [matrix, begin, end, column] = blocks[first - first_tasks.begin()];
    size_t panels[tuning::kStreams];
    for (size_t stream = 0; stream < tuning::kStreams; ++stream)
      panels[stream] = stream * matrix->groups + task - *first;
    context.kernels.multiply(*matrix, panels, {row_of(operands, begin), operands.stride}, end - begin,
                             {row_of(outputs, begin) + column, outputs.stride});
  });
}

}  // namespace specphase
