// A unit that includes this must define `Floats`, `kTile`, `multiply_add` and `any_above`; for bfloat16
// weights `store_operand` and `multiply_line`; and for quantised ones:
//
//   kInt8OperandBits      the width of the integers that meet int8 weights; those for 4 bits have 8
//   splat_word            one word of an operand in every lane
//   nvfp4_levels          replaces each byte, a code, with its entry in kNvfp4Levels
//   add_products<bits>    adds unsigned fields of weights times signed fields of inputs to running sums
//   total_of_products     turns a block's running sums into 32-bit integers
#pragma once

#include "attention.h"
#include "linear.h"
#include "quantizer.h"
#include "rowwise.h"

namespace specphase {
namespace {

// The table is constant, so that loading the module runs no instruction that the processor may lack.
constexpr Kernels kernel_table(const char* name) {
  return {name,    quantize, encode,     multiply,  attention_scratch_floats,
          attend,  add_norm, silu_gate,  gelu_gate, soft_cap,
          maximum, sum_exp,  find_above, temper,    draw};
}

}  // namespace
}  // namespace specphase
