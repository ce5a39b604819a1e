#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "require.h"
#include "tuning.h"

namespace specphase {
namespace {

constexpr size_t kStripePairs = kStripeInputs / 2;

size_t stripe_lines(size_t bits) { return bits == 8 ? kStripeLines<8> : kStripeLines<4>; }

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

Matrix allocate_matrix(Arena& arena, size_t outputs, size_t inputs, size_t bits) {
  require(outputs > 0 && inputs > 0 && outputs <= INT32_MAX && inputs <= INT32_MAX,
          "a matrix needs from 1 to 2^31 - 1 outputs and inputs");
  require(bits == 16 || bits == 8 || bits == 4, "a weight has 16, 8 or 4 bits");
  const size_t groups = divide_up(outputs, tuning::kStreams * kPanel);
  const size_t lines =
      bits == 16 ? divide_up(inputs, 2) : divide_up(inputs, kStripeInputs) * stripe_lines(bits);
  void* panels = arena.take(checked_product(groups * tuning::kStreams * kPanel * sizeof(Pair), lines));
  return {static_cast<Pair*>(panels), outputs, inputs, groups, lines, bits};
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
      if (matrix.bits == 16) {
        fill_lanes(first_lane + stripe * kStripePairs * kPanel);
        continue;
      }
      alignas(kCacheLine) Pair wide[kStripePairs * kPanel] = {}, narrow[kStripeLines<8> * kPanel];
      fill_lanes(wide);
      context.kernels.quantize(wide, matrix.bits, narrow);
      const size_t lines = stripe_lines(matrix.bits);
      for (size_t line = 0; line < lines; ++line) {
        std::copy_n(narrow + line * kPanel, lanes, first_lane + (stripe * lines + line) * kPanel);
      }
    }
  });
}

void unpack_row(const Matrix& matrix, size_t output, float* row) {
  const Pair* lane = panel_of(matrix, output) + output % kPanel;
  const size_t bits = matrix.bits;
  for (size_t input = 0; input < matrix.inputs; ++input) {
    if (bits == 16) {
      row[input] = half_of(lane[input / 2 * kPanel], input % 2);
      continue;
    }
    const Pair* stripe = lane + input / kStripeInputs * stripe_lines(bits) * kPanel;
    const size_t block = input / kBlockInputs % 2, line = input & (bits - 1);
    const Pair field = stripe[(1 + block * bits + line) * kPanel] >> (input % kBlockInputs - line);
    const int code = static_cast<int>(field & ((1u << bits) - 1));
    row[input] = static_cast<float>(code - (1 << (bits - 1))) * half_of(*stripe, block);
  }
}

}  // namespace specphase
