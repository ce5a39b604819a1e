// These functions fill a matrix's outputs from `first` on, which begins a panel. They check their sources.
#pragma once

#include "context.h"
#include "ggml_types.h"

namespace specphase {

template <class Value>
struct Table {
  const Value* values;  // [rows][columns]
  size_t rows, columns;

  const Value* row(size_t index) const { return values + index * columns; }
};

// The weights are bfloat16. A matrix of another format has them quantised.
void pack_floats(Context& context, const Matrix& matrix, size_t first, Table<std::uint16_t> weights);

void pack_ggml(Context& context, const Matrix& matrix, size_t first, const GgmlType& type,
               Table<std::uint8_t> blocks);

// Each input has a byte, and each group has the bits of its scale and perhaps a zero point.
void pack_codes(Context& context, const Matrix& matrix, size_t first, Table<std::uint8_t> codes,
                Table<Pair> scales, Table<std::uint8_t> zeros);

}  // namespace specphase
