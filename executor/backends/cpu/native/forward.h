// One pass through a model's operations, each cut into tasks over its outputs.
#pragma once

#include <functional>

#include "context.h"
#include "operations.h"
#include "plan.h"

namespace specphase {

// A head's second input.
struct States {
  const float* values = nullptr;  // [rows][width]
  size_t rows = 0, width = 0;
  bool are_features = false;  // The target's, rather than the head's own.
};

struct Outputs {
  Rows logits, features;  // Each with its width as its stride.
  size_t logit_rows, feature_rows;
};

// Has every rank's experts run. x: [rows][width]; experts: [rows][top_k]; outputs: [rows][top_k][width].
struct Dispatch {
  size_t mixture, rows, top_k;
  Rows x;
  const std::int64_t* experts;
  Rows outputs;  // Its stride is the width.
};
using Exchange = std::function<void(const Dispatch&)>;

struct Inputs {
  const Plan& plan;
  const RowMasks& row_masks;
  const Integers &tokens, &logit_rows;
  const States& states;
  const Exchange& exchange;
};

// What the attention kernel was really given. The `plan-before-run` rule holds this against the plan.
struct Report {
  std::vector<size_t> rows, kv_lens;      // [requests]
  std::vector<AttentionSettings> layers;  // They are in the order in which they ran.
};

// The caller has checked the inputs and holds the pool's lock.
Report forward(Context& context, const Architecture& architecture, const Inputs& inputs,
               const Outputs& outputs);

}  // namespace specphase
