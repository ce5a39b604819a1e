// The native side holds a model in this form. executor/models/operations.py says what each operation means.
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

struct Norm {
  std::vector<float> weight;
  float eps;
};

struct Bias {
  std::vector<float> values;
};

struct Scale {
  float factor;
};

struct HeadNorm {
  std::vector<float> queries, keys;
  float eps;
};

// The parts' outputs lie side by side. Each part has a format of its own.
struct Linear {
  std::vector<Matrix> parts;
  size_t outputs;
};

// This takes the place of a drafter's last Linear. `coarse` holds the rows less their mean.
struct CheapHead {
  Matrix exact, coarse;
  std::vector<float> mean;
};

struct Attend {
  size_t layer;
  AttentionSettings settings;
  bool rotates;
};

struct Gate {
  bool is_gelu;
};

struct Expert {
  Matrix gate, up, down;
};

struct Mixture {
  Matrix router;
  std::vector<Expert> experts;  // This rank holds these, from number `first` on.
  size_t first, top_k;
  bool normalized;

  bool is_sharded() const { return experts.size() < router.outputs; }
};

struct KeepLogitRows {};

struct Tap {
  bool from_x;
  size_t column;  // It writes to the features from this column on.
};

struct Overwrite {
  bool onto_x;
};

struct TakeStates {
  Matrix projection;
  std::vector<std::vector<float>> norms;
  float eps;
};

struct JoinEmbedding {
  Matrix table;
  std::vector<float> norm;
  float eps;
};

using Operation = std::variant<Embed, AddNorm, Norm, Bias, Scale, HeadNorm, Linear, Attend, Gate, Mixture,
                               KeepLogitRows, Tap, Overwrite, TakeStates, JoinEmbedding, CheapHead>;

struct Architecture {
  size_t layers, heads, kv_heads;
  std::vector<float> rope_frequencies;  // [head_dim / 2]
  float logit_cap;                      // 0 is off.
  std::vector<Operation> operations = {};
  size_t vocab_size = 0, hidden = 0, feature_size = 0;
  size_t widest = 0;  // Neither x, as any operation's input, nor a router's scores are wider.

  size_t head_dim() const { return 2 * rope_frequencies.size(); }
};

}  // namespace specphase
