// These functions pack weights into panels, read them back, and multiply by them.
#pragma once

#include <vector>

#include "context.h"

namespace specphase {

Matrix allocate_matrix(Arena& arena, size_t outputs, size_t inputs, Format format);

size_t bytes_of(const Matrix& matrix);

// `source` is [count][matrix.inputs] bfloat16, and becomes the outputs from `first` on.
void pack_rows(const Matrix& matrix, size_t first, const std::uint16_t* source, size_t count,
               Context& context);

// NVFP4 is packed likewise, from the form in which checkpoints hold it.
struct Nvfp4Rows {
  const std::uint8_t* codes;    // [count][matrix.inputs / 2]
  const std::uint16_t* scales;  // [count][matrix.inputs / 16] bfloat16, halved
  float factor;
};
void pack_rows(const Matrix& matrix, size_t first, const Nvfp4Rows& source, size_t count, Context& context);

// `row` is [matrix.inputs]. The matrix must not be NVFP4.
void unpack_row(const Matrix& matrix, size_t output, float* row);

// A product multiplies rows `begin` to `end` by one matrix.
struct Product {
  const Matrix* matrix;
  size_t begin, end;
};
// outputs = operands @ matrix.T for each product, all in one stage. The matrices have equally many outputs.
void multiply_rows(Context& context, const std::vector<Product>& products, Rows operands, Rows outputs);

}  // namespace specphase
