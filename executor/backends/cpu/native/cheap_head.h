// A drafter's output head scores every token with two-bit weights, and then the likeliest ones exactly.
#pragma once

#include "context.h"
#include "operations.h"

namespace specphase {

CheapHead make_cheap_head(Context& context, Arena& arena, const Matrix& exact);

// `x` is [rows][inputs], and `operands` is x encoded for the coarse matrix. They are encoded again on the
// way.
void apply_cheap_head(Context& context, const CheapHead& head, Rows x, Rows operands, size_t rows,
                      Rows logits);

}  // namespace specphase
