#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"
#include "tuning.h"

namespace specphase {
namespace {

// An output's pair in the first line; each next pair is kPanel further on.
Pair* lane_of(const Matrix& matrix, size_t output) {
  return matrix.panels + output / kPanel * matrix.lines * kPanel + output % kPanel;
}

}  // namespace

Matrix allocate_matrix(Arena& arena, size_t outputs, size_t inputs) {
  require(outputs > 0 && inputs > 0 && outputs <= INT32_MAX && inputs <= INT32_MAX,
          "a matrix needs from 1 to 2^31 - 1 outputs and inputs");
  const size_t groups = divide_up(outputs, tuning::kStreams * kPanel), lines = divide_up(inputs, 2);
  void* panels = arena.take(checked_product(groups * tuning::kStreams * kPanel * sizeof(Pair), lines));
  return {static_cast<Pair*>(panels), outputs, inputs, groups, lines};
}

void pack_rows(const Matrix& matrix, size_t first, const std::uint16_t* source, size_t count,
               ThreadPool& pool) {
  constexpr size_t kBlockLines = 64;  // Few enough to stay in cache until all their lanes are written.
  const size_t first_panel = first / kPanel, inputs = matrix.inputs, whole_pairs = inputs / 2;
  pool.each(divide_up(first + count, kPanel) - first_panel, [&](size_t task, size_t) {
    const size_t begin = std::max(first, (first_panel + task) * kPanel);
    const size_t end = std::min(first + count, (first_panel + task + 1) * kPanel);
    for (size_t block = 0; block < matrix.lines; block += kBlockLines) {
      for (size_t output = begin; output < end; ++output) {
        const std::uint16_t* row = source + (output - first) * inputs;
        Pair* lane = lane_of(matrix, output);
        size_t line = block;
        for (; line < std::min(block + kBlockLines, whole_pairs); ++line) {
          lane[line * kPanel] = row[2 * line] | Pair{row[2 * line + 1]} << 16;
        }
        if (2 * line + 1 == inputs) lane[line * kPanel] = row[2 * line];
      }
    }
  });
}

void unpack_row(const Matrix& matrix, size_t output, float* row) {
  const Pair* lane = lane_of(matrix, output);
  for (size_t input = 0; input < matrix.inputs; ++input) {
    const Pair pair = lane[input / 2 * kPanel];
    const std::uint32_t bits = input % 2 ? pair & 0xFFFF0000u : pair << 16;
    std::memcpy(row + input, &bits, sizeof bits);
  }
}

}  // namespace specphase
