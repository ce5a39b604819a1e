// A model as the native side holds it. See executor/models/description.py for what each operation means.
#pragma once

#include <variant>
#include <vector>

#include "kernels.h"

namespace specphase {

struct Embed {
  Matrix table;
};

struct AddNorm {
  std::vector<float> weight;
  float eps;
};

struct Linear {
  Matrix matrix;
};

struct Attend {
  size_t layer;
  AttentionSettings settings;
};

struct SiluGate {};

struct KeepWanted {};

using Operation = std::variant<Embed, AddNorm, Linear, Attend, SiluGate, KeepWanted>;

struct Architecture {
  size_t layers, heads, kv_heads;
  std::vector<float> rope_frequencies;  // [head_dim / 2]
  std::vector<Operation> operations = {};
  size_t vocab_size = 0, hidden = 0;
  size_t widest = 0;  // Of x, as the input of any operation.

  size_t head_dim() const { return 2 * rope_frequencies.size(); }
};

}  // namespace specphase
