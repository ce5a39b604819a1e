// A forward passes once through a model's operations, and cuts each into tasks over its outputs.
#pragma once

#include <functional>

#include "attention_layers.h"

namespace specphase {

// States are a draft head's second input.
struct States {
  const float* values = nullptr;  // [rows][width]
  size_t rows = 0, width = 0;
  bool are_features = false;  // They are the target's, rather than the head's own.
};

struct Outputs {
  Rows logits, features;  // Each has its width as its stride.
  size_t logit_rows, feature_rows;
};

// A dispatch has every rank's experts run on x [rows][width] and experts [rows][top_k]. It fills outputs
// [rows][top_k][width].
struct Dispatch {
  size_t mixture, rows, top_k;
  Rows x;
  const std::int64_t* experts;
  Rows outputs;  // Its stride is the width.
};

// A forward reaches the other ranks through these.
struct Exchange {
  std::function<void(const Dispatch&)> dispatch;
  // It gives every rank's x [rows][width], as [ranks][rows][width].
  std::function<std::vector<float>(Rows x, size_t rows, size_t width)> gather;
};

struct Inputs {
  const Plan& plan;
  const RowMasks& row_masks;
  const Integers &tokens, &logit_rows;
  const States& states;
  const Exchange& exchange;
};

struct Report {
  AttentionReport attention;
  std::vector<size_t> state_lens;  // A recurrent model gives what each request's slot covered beforehand.
};

// The caller has checked the inputs and holds the pool's lock.
Report forward(Context& context, const Architecture& architecture, const Inputs& inputs,
               const Outputs& outputs);

}  // namespace specphase
