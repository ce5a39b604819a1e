// These functions make room for matrices, and multiply by them.
#pragma once

#include <vector>

#include "context.h"

namespace specphase {

Matrix allocate_matrix(Arena& arena, size_t outputs, size_t inputs, Format format, float factor);

size_t bytes_of(const Matrix& matrix);

Pair* panel_of(const Matrix& matrix, size_t output);

// A product multiplies rows `begin` to `end` by one matrix, and fills their outputs from `column` on.
struct Product {
  const Matrix* matrix;
  size_t begin, end, column;
};
// outputs = operands @ matrix.T for each product, all in one stage.
void multiply_rows(Context& context, const std::vector<Product>& products, Rows operands, Rows outputs);

}  // namespace specphase
