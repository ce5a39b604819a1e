// These operations need nothing but one row of x and of each buffer.
#pragma once

#include "context.h"
#include "operations.h"

namespace specphase {

// A forward's values lie here. Each holds all its rows.
struct Registers {
  Rows x;
  std::vector<Rows> buffers;
  Rows features;
  const std::int64_t* tokens;
};

void apply_to_row(const Kernels& kernels, const RowOperations& operations, const Registers& registers,
                  size_t row);

void add_to(float* x, const std::vector<float>& values);

// Turns [2 * count] into [count], in place.
void apply_gate(const Kernels& kernels, const Gate& gate, float* x, size_t count);

}  // namespace specphase
