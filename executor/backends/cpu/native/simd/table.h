// A unit that includes this must define `Floats`, `kTile`, `multiply_add` and `any_above`; for bfloat16
// weights `store_operand` and `multiply_line`; and for quantised ones:
//
//   kOperandBitsBesideBytes  the width of the integers that meet 8-bit levels; smaller ones meet 8 bits
//   splat_word               one word of an operand in every lane
//   from_fp16                widens a vector of float16 values
//   look_up                  replaces each byte with its entry in a table of 16
//   start_of_sums<bits>      makes a running sum from what its low and its high half are to start at
//   add_products<bits>       adds unsigned fields of weights times signed fields of inputs to running sums
//   total_of_products        turns a block's running sums into 32-bit integers
#pragma once

#include "attention.h"
#include "linear.h"
#include "peak.h"
#include "quantizer.h"
#include "rowwise.h"

namespace specphase {
namespace {

// The table is constant, so that loading the module runs no instruction that the processor may lack.
constexpr Kernels kernel_table(const char* name, const RecurrentKernels& recurrent) {
  return {name,
          quantize,
          decode,
          encode,
          multiply,
          attention_scratch_floats,
          attend,
          add_norm,
          norm,
          gate,
          clamped_gate,
          soft_cap,
          maximum,
          shift_and_top,
          sum_exp,
          find_above,
          temper,
          draw,
          kOperandBitsBesideBytes,
          repeat_products,
          &recurrent};
}

}  // namespace
}  // namespace specphase
