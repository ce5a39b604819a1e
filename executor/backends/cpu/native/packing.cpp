#include "packing.h"

#include <algorithm>
#include <cstring>

#include "matrix.h"
#include "require.h"
#include "stripes.h"

namespace specphase {
namespace {

// A piece is the part of a source that one stripe holds.
struct Piece {
  size_t row, rows, input, inputs;
};

// Calls body(piece, its lines in the matrix) on all threads.
template <class Body>
void each_piece(Context& context, const Matrix& matrix, size_t first, size_t rows, const Body& body) {
  require(first % kPanel == 0 && first <= matrix.outputs && rows <= matrix.outputs - first,
          "the weights do not fit their matrix");
  const auto held = context.pool.lock();
  const size_t stripe_lines = stripe_shape(matrix.format, kStripeInputs).lines;
  context.pool.each(divide_up(rows, kPanel), [&](size_t panel, size_t) {
    const size_t row = panel * kPanel;
    Pair* lines = panel_of(matrix, first + row);
    for (size_t input = 0; input < matrix.inputs; input += kStripeInputs, lines += stripe_lines * kPanel) {
      body(Piece{row, std::min(kPanel, rows - row), input, std::min(kStripeInputs, matrix.inputs - input)},
           lines);
    }
  });
}

// Calls read(piece, plain stripe), and packs what it gives. Outputs and inputs that it leaves out are zero.
template <class Read>
void each_stripe(Context& context, const Matrix& matrix, size_t first, size_t rows, const Read& read) {
  each_piece(context, matrix, first, rows, [&](Piece piece, Pair* lines) {
    alignas(kCacheLine) PlainStripe plain{};
    read(piece, plain);
    store_stripe(plain, matrix.format, stripe_shape(matrix.format, piece.inputs), lines);
  });
}

// Writes each row's values down its lane of consecutive lines.
template <class Value>
void transpose(Table<Value> source, Piece piece, Pair* lines) {
  constexpr size_t kEach = sizeof(Pair) / sizeof(Value);
  const size_t whole = piece.inputs / kEach;
  for (size_t lane = 0; lane < piece.rows; ++lane) {
    const Value* const values = source.row(piece.row + lane) + piece.input;
    for (size_t line = 0; line < whole; ++line) {
      std::memcpy(lines + line * kPanel + lane, values + line * kEach, sizeof(Pair));
    }
    std::memcpy(lines + whole * kPanel + lane, values + whole * kEach, piece.inputs % kEach * sizeof(Value));
  }
}

bool is_quantizable(Format format) {
  switch (format.scales) {
    case Scales::kBf16:
      return (format.codes == Codes::kInt4 || format.codes == Codes::kInt8) && format.group == 32;
    case Scales::kBytes:
      return format.codes == Codes::kInt6 && format.group == 16;
    default:
      return format.scales == Scales::kSixBitsAndMinima;
  }
}

}  // namespace

void pack_floats(Context& context, const Matrix& matrix, size_t first, Table<std::uint16_t> weights) {
  const Format format = matrix.format;
  require(weights.columns == matrix.inputs && (format.codes == Codes::kBf16 || is_quantizable(format)),
          "the weights do not fit their matrix");
  if (format.codes == Codes::kBf16) {
    return each_piece(context, matrix, first, weights.rows,
                      [&](Piece piece, Pair* lines) { transpose(weights, piece, lines); });
  }
  each_stripe(context, matrix, first, weights.rows, [&](Piece piece, PlainStripe& plain) {
    alignas(kCacheLine) Pair floats[kStripeInputs / 2 * kPanel] = {};
    transpose(weights, piece, floats);
    context.kernels.quantize(floats, format, stripe_shape(format, piece.inputs).groups, plain);
  });
}

void pack_ggml(Context& context, const Matrix& matrix, size_t first, const GgmlType& type,
               Table<std::uint8_t> blocks) {
  const Format format = matrix.format;
  require(format.codes == type.format.codes && format.scales == type.format.scales &&
              format.group == type.format.group && matrix.inputs % type.block_inputs == 0 &&
              blocks.columns == matrix.inputs / type.block_inputs * type.block_bytes,
          "the weights do not fit their matrix");
  each_stripe(context, matrix, first, blocks.rows, [&](Piece piece, PlainStripe& plain) {
    const size_t start = piece.input / type.block_inputs * type.block_bytes;
    const size_t count = piece.inputs / type.block_inputs;
    for (size_t lane = 0; lane < piece.rows; ++lane) {
      const std::uint8_t* const bytes = blocks.row(piece.row + lane) + start;
      for (size_t index = 0; index < count; ++index)
        type.read(bytes + index * type.block_bytes, index, lane, plain);
    }
  });
}

void pack_codes(Context& context, const Matrix& matrix, size_t first, Table<std::uint8_t> codes,
                Table<Pair> scales, Table<std::uint8_t> zeros) {
  const Format format = matrix.format;
  const bool has_zeros = format.scales == Scales::kFp32AndZeros;
  require(codes.columns == matrix.inputs && format.codes != Codes::kBf16,
          "the weights do not fit their matrix");
  require(scales.rows == codes.rows && scales.columns == divide_up(matrix.inputs, format.group) &&
              (!has_zeros || (zeros.rows == scales.rows && zeros.columns == scales.columns)),
          "each group needs its scale");
  each_stripe(context, matrix, first, codes.rows, [&](Piece piece, PlainStripe& plain) {
    transpose(codes, piece, plain.codes[0]);
    const size_t start = piece.input / format.group, count = divide_up(piece.inputs, format.group);
    for (size_t lane = 0; lane < piece.rows; ++lane) {
      for (size_t group = 0; group < count; ++group) {
        plain.scales[group][lane] = scales.row(piece.row + lane)[start + group];
        if (has_zeros) plain.minima[group][lane] = zeros.row(piece.row + lane)[start + group];
      }
    }
  });
}

}  // namespace specphase
