#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"
#include "tuning.h"

namespace specphase {
namespace {

constexpr size_t kStripePairs = kStripeInputs / 2;

using Int8 = Block<Format::kInt8>;
using Int4 = Block<Format::kInt4>;
using Nvfp4 = Block<Format::kNvfp4>;

size_t stripe_lines(Format format) {
  return format == Format::kInt8 ? Int8::kStripeLines : Int4::kStripeLines;
}

size_t panel_lines(size_t inputs, Format format) {
  if (format == Format::kBf16) return divide_up(inputs, 2);
  if (format == Format::kNvfp4) return divide_up(inputs, 2 * Nvfp4::kInputs) * Nvfp4::kStripeLines;
  return divide_up(inputs, kStripeInputs) * stripe_lines(format);
}

Pair* panel_of(const Matrix& matrix, size_t output) {
  return matrix.panels + output / kPanel * matrix.lines * kPanel;
}

// Writes `count` bfloat16 values down one lane of consecutive lines.
void fill_lane(Pair* lane, const std::uint16_t* values, size_t count) {
  for (size_t line = 0; line < count / 2; ++line) {
    lane[line * kPanel] = values[2 * line] | Pair{values[2 * line + 1]} << 16;
  }
  if (count % 2) lane[count / 2 * kPanel] = values[count - 1];
}

float half_of(Pair pair, size_t half) {
  const std::uint32_t bits = half ? pair & 0xFFFF0000u : pair << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace

Matrix allocate_matrix(Arena& arena, size_t outputs, size_t inputs, Format format) {
  require(outputs > 0 && inputs > 0 && outputs <= INT32_MAX && inputs <= INT32_MAX,
          "a matrix needs from 1 to 2^31 - 1 outputs and inputs");
  const bool is_nvfp4 = format == Format::kNvfp4;
  require(!is_nvfp4 || inputs % Nvfp4::kInputs == 0, "NVFP4 needs whole blocks of inputs");
  const size_t groups = divide_up(outputs, tuning::kStreams * kPanel);
  const size_t lines = panel_lines(inputs, format);
  void* panels = arena.take(checked_product(groups * tuning::kStreams * kPanel * sizeof(Pair), lines));
  void* factors = is_nvfp4 ? arena.take(round_up(outputs, kPanel) * sizeof(float)) : nullptr;
  return {static_cast<Pair*>(panels), outputs, inputs, groups, lines, format, static_cast<float*>(factors)};
}

size_t bytes_of(const Matrix& matrix) {
  const size_t panels = matrix.groups * tuning::kStreams * matrix.lines * kPanel * sizeof(Pair);
  return panels + (matrix.factors ? matrix.outputs * sizeof(float) : 0);
}

void pack_rows(const Matrix& matrix, size_t first, const std::uint16_t* source, size_t count,
               Context& context) {
  const size_t first_panel = first / kPanel, inputs = matrix.inputs;
  context.pool.each(divide_up(first + count, kPanel) - first_panel, [&](size_t task, size_t) {
    // A panel's other lanes may belong to another tensor.
    const size_t begin = std::max(first, (first_panel + task) * kPanel);
    const size_t lanes = std::min(first + count, (first_panel + task + 1) * kPanel) - begin;
    Pair* const first_lane = panel_of(matrix, begin) + begin % kPanel;
    for (size_t stripe = 0; stripe * kStripeInputs < inputs; ++stripe) {
      const auto fill_lanes = [&](Pair* lines) {
        const size_t input = stripe * kStripeInputs;
        for (size_t lane = 0; lane < lanes; ++lane) {
          fill_lane(lines + lane, source + (begin - first + lane) * inputs + input,
                    std::min(kStripeInputs, inputs - input));
        }
      };
      if (matrix.format == Format::kBf16) {
        fill_lanes(first_lane + stripe * kStripePairs * kPanel);
        continue;
      }
      alignas(kCacheLine) Pair wide[kStripePairs * kPanel] = {}, narrow[Int8::kStripeLines * kPanel];
      fill_lanes(wide);
      context.kernels.quantize(wide, matrix.format, narrow);
      const size_t lines = stripe_lines(matrix.format);
      for (size_t line = 0; line < lines; ++line) {
        std::copy_n(narrow + line * kPanel, lanes, first_lane + (stripe * lines + line) * kPanel);
      }
    }
  });
}

void pack_rows(const Matrix& matrix, size_t first, const Nvfp4Rows& source, size_t count, Context& context) {
  const size_t first_panel = first / kPanel, blocks = matrix.inputs / Nvfp4::kInputs;
  std::fill_n(matrix.factors + first, count, source.factor);
  context.pool.each(divide_up(first + count, kPanel) - first_panel, [&](size_t task, size_t) {
    const size_t panel = (first_panel + task) * kPanel;
    for (size_t output = std::max(first, panel); output < std::min(first + count, panel + kPanel); ++output) {
      Pair* const lane = panel_of(matrix, output) + output % kPanel;
      for (size_t block = 0; block < blocks; ++block) {
        const size_t at = (output - first) * blocks + block;
        Pair* const stripe = lane + block / 2 * Nvfp4::kStripeLines * kPanel;
        *stripe |= Pair{source.scales[at]} << 16 * (block % 2);
        // A byte holds an even input and an odd one, and those go to a line each.
        Pair evens = 0, odds = 0;
        for (size_t field = 0; field < Nvfp4::kInputs / 2; ++field) {
          const Pair byte = source.codes[at * Nvfp4::kInputs / 2 + field];
          evens |= (byte & 0xF) << 4 * field;
          odds |= (byte >> 4) << 4 * field;
        }
        stripe[(1 + block % 2 * Nvfp4::kLines) * kPanel] = evens;
        stripe[(2 + block % 2 * Nvfp4::kLines) * kPanel] = odds;
      }
    }
  });
}

void unpack_row(const Matrix& matrix, size_t output, float* row) {
  const Pair* lane = panel_of(matrix, output) + output % kPanel;
  const size_t bits = matrix.format == Format::kInt8 ? Int8::kBits : Int4::kBits;
  for (size_t input = 0; input < matrix.inputs; ++input) {
    if (matrix.format == Format::kBf16) {
      row[input] = half_of(lane[input / 2 * kPanel], input % 2);
      continue;
    }
    const Pair* stripe = lane + input / kStripeInputs * stripe_lines(matrix.format) * kPanel;
    const size_t block = input / kBlockInputs % 2, line = input & (bits - 1);
    const Pair field = stripe[(1 + block * bits + line) * kPanel] >> (input % kBlockInputs - line);
    const int code = static_cast<int>(field & ((1u << bits) - 1));
    row[input] = static_cast<float>(code - (1 << (bits - 1))) * half_of(*stripe, block);
  }
}

void multiply_rows(Context& context, const std::vector<Product>& products, Rows operands, Rows outputs) {
  std::vector<Product> blocks;
  for (const auto& [matrix, begin, end] : products) {
    // Blocks are of equal size: a short last one would read all the weights again for little work.
    const size_t rows = end - begin, count = divide_up(rows, tuning::kBlockRows);
    for (size_t block = 0; block < count; ++block) {
      blocks.push_back({matrix, begin + rows * block / count, begin + rows * (block + 1) / count});
    }
  }
  if (blocks.empty()) return;
  const size_t groups = blocks.front().matrix->groups;
  context.pool.each(blocks.size() * groups, [&](size_t task, size_t) {
    const Product& block = blocks[task / groups];
    context.kernels.multiply(*block.matrix, task % groups, {row_of(operands, block.begin), operands.stride},
                             block.end - block.begin, {row_of(outputs, block.begin), outputs.stride});
  });
}

}  // namespace specphase
