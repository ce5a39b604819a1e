// Packing weights into panels, and reading them back.
#pragma once

#include "context.h"

namespace specphase {

Matrix allocate_matrix(Arena& arena, size_t outputs, size_t inputs, size_t bits);

// source: [count][matrix.inputs] bfloat16, which become the outputs from `first` on.
void pack_rows(const Matrix& matrix, size_t first, const std::uint16_t* source, size_t count,
               Context& context);

// row: [matrix.inputs]
void unpack_row(const Matrix& matrix, size_t output, float* row);

}  // namespace specphase
