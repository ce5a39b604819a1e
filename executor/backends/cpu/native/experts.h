// A mixture's two halves: choosing each row's experts, and running those that this rank holds.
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

// scores: [rows][all experts], which this overwrites. Of equal scores, the lower expert wins.
Routing route(Context& context, const Mixture& mixture, Rows scores, size_t rows);

// Row i of `outputs` becomes the output of expert `experts[i]` for row i / picks_per_row of `x`.
// Only the weights of those experts are read, once for all their rows.
void apply_experts(Context& context, const Mixture& mixture, Rows x, const Integers& experts,
                   size_t picks_per_row, Rows outputs);

}  // namespace specphase
