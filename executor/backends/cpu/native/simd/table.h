// The kernels, for a unit that has defined `Floats`, `kTile`, `multiply_add`, `any_above`,
// `store_operand` and `multiply_line`.
#pragma once

#include "attention.h"
#include "linear.h"
#include "rowwise.h"

namespace specphase {
namespace {

// Constant, so that loading the module runs no instruction that the processor may lack.
constexpr Kernels kernel_table(const char* name) {
  return {name,    encode,     multiply,  attention_scratch_floats,
          attend,  add_norm,   silu_gate, maximum,
          sum_exp, find_above, temper,    draw};
}

}  // namespace
}  // namespace specphase
