// These probes find the machine's limits, for a benchmark to hold the kernels against.
#pragma once

#include "context.h"

namespace specphase {

// Gives the most bytes a second that the pool reads from pages like the weights', in any of several patterns.
double read_bandwidth(Context& context, size_t bytes);

// Gives the most multiply-adds a second. The operands are integers of 8 or 16 bits, or else floats.
double peak_arithmetic(Context& context, size_t operand_bits);

}  // namespace specphase
