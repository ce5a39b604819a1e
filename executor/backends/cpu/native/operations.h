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

struct Tap {
  bool from_x;
  size_t column;  // Of the features.
};

struct Overwrite {
  bool onto_x;
};

struct TakeStates {
  Linear projection;
  std::vector<std::vector<float>> norms;
  float eps;
};

struct JoinEmbedding {
  Matrix table;
  std::vector<float> norm;
  float eps;
};

using Operation = std::variant<Embed, AddNorm, Linear, Attend, SiluGate, KeepWanted, Tap, Overwrite,
                               TakeStates, JoinEmbedding>;

struct Architecture {
  size_t layers, heads, kv_heads;
  std::vector<float> rope_frequencies;  // [head_dim / 2]
  std::vector<Operation> operations = {};
  size_t vocab_size = 0, hidden = 0, feature_size = 0;
  size_t widest = 0;  // Of x, as the input of any operation.

  size_t head_dim() const { return 2 * rope_frequencies.size(); }
};

}  // namespace specphase
