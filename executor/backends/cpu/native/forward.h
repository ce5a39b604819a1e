// One pass through a model's operations, each cut into tasks over its outputs.
#pragma once

#include "context.h"
#include "operations.h"
#include "plan.h"

namespace specphase {

struct Inputs {
  const Plan& plan;
  const Sights& sights;
  const Integers &tokens, &wanted;
};

// The caller has checked the inputs and holds the pool's lock.
void forward(Context& context, const Architecture& architecture, const Inputs& inputs, Rows logits);

}  // namespace specphase
