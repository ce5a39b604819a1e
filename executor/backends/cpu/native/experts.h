// A mixture has two halves: it chooses each row's experts, and runs those that this rank holds.
#pragma once

#include "context.h"
#include "operations.h"
#include "plan.h"

namespace specphase {

// Both are [rows][top_k], with each row's experts in ascending order.
struct Routing {
  Integers experts;
  std::vector<float> weights;
};

// `scores` is [rows][all experts], and is overwritten. Of equal scores, the lower expert wins.
Routing route(Context& context, const Mixture& mixture, Rows scores, size_t rows);

// Row i of `outputs` becomes the output of expert `experts[i]` for row i / picks_per_row of `x`.
// Only the weights of those experts are read, once for all their rows.
void apply_experts(Context& context, const Mixture& mixture, Rows x, const Integers& experts,
                   size_t picks_per_row, Rows outputs);

}  // namespace specphase
