// The native side holds a model in this form. executor/models/operations.py says what each operation means.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels.h"

namespace specphase {

constexpr size_t kResidual = 0;  // This buffer holds the residual stream.

// The operations up to `RowOperations` need nothing but their own row.

struct Embed {
  Matrix table;
};

struct JoinEmbedding {
  Matrix table;
  std::vector<float> norm;  // If this is empty, the embedding is scaled instead.
  float eps, scale;
};

struct AddNorm {
  std::vector<float> weight;
  float eps;
};

// This stands for Norm and for a run of HeadNorm: `count` parts from `column` on, each as wide as the weight.
struct Norm {
  size_t column, count;
  std::vector<float> weight;
  float eps;
};

struct Bias {
  std::vector<float> values;
};

struct Scale {
  float factor;
  bool with_residual;
};

struct Gate {
  Activation activation;
  float alpha, limit;  // A limit above 0 makes it a ClampedGate.
};

// This stands for Save and for Split: the buffer takes x from `column` on.
struct Save {
  size_t buffer, column;
};

struct Restore {
  size_t buffer;
  std::vector<std::pair<size_t, size_t>> columns;  // Each run has its first column and its end.
};

struct Add {
  size_t buffer;
};

struct Multiply {
  size_t buffer;
  Activation activation;
  bool broadcasts;  // The buffer has one column.
};

struct Tap {
  std::optional<size_t> buffer;
  size_t column, width;  // It fills these columns of the features.
};

using RowOperation =
    std::variant<Embed, JoinEmbedding, AddNorm, Norm, Bias, Scale, Gate, Save, Restore, Add, Multiply, Tap>;

// Neighbouring row operations share a stage, so a row goes through them all while it is in the cache.
struct RowOperations {
  std::vector<std::pair<RowOperation, size_t>> operations;  // Each comes with the width of x before it.
};

// The parts' outputs lie side by side. Each part has a format of its own.
struct Linear {
  std::vector<Matrix> parts;
};

// This takes the place of a drafter's last Linear. `coarse` holds the rows less their mean.
struct CheapHead {
  Matrix exact, coarse;
  std::vector<float> mean;
};

struct Rope {
  std::vector<float> frequencies;
  float factor;
};

// With no query heads, this stands for Append.
struct Attend {
  size_t pool, first_head;  // Its cache is these KV heads of that pool.
  size_t heads, kv_heads, head_dim;
  AttentionSettings settings;
  std::optional<size_t> rope;
  std::vector<float> sinks;  // [heads], or empty
  bool writes;
};

struct StartBlock {};

struct ConvolveBlock {
  std::vector<float> weights;  // [taps][channels]
  size_t taps, groups;
  size_t buffer, column;  // Its [taps][groups] values lie in the buffer from this column on.
};

// A recurrence owns floats of each state slot, and of each kept column, from these offsets on.
struct StatePlace {
  size_t state, kept, input_size;
};

// Its state is [taps - 1][channels], with the oldest token first.
struct Convolve {
  StatePlace place;
  std::vector<float> weights;  // [taps][channels]
  Activation activation;
};

struct DeltaRule {
  StatePlace place;
  size_t key_heads, value_heads, key_dim, value_dim;
  std::vector<float> rates, time_biases;  // [value_heads]
  bool tiled;
};

struct Expert {
  Matrix gate, up, down;
  std::vector<float> gate_up_bias, down_bias;  // Both may be empty.
};

struct Mixture {
  Matrix router;
  std::vector<Expert> experts;  // This rank holds these, from number `first` on.
  size_t first, top_k;
  bool normalized;
  Gate gate;
  std::optional<size_t> router_input;
  std::vector<float> router_bias, expert_scales;  // Each is [all experts], or empty.

  size_t width() const { return experts.front().down.outputs; }
  bool is_sharded() const { return experts.size() < router.outputs; }
};

struct Gather {
  size_t ranks;
};

struct KeepLogitRows {
  std::vector<size_t> buffer_widths;
};

struct TakeStates {
  std::optional<Matrix> projection;
  std::vector<std::vector<float>> norms;
  float eps;
};

using Operation = std::variant<RowOperations, Linear, CheapHead, Attend, Convolve, DeltaRule, Mixture,
                               KeepLogitRows, TakeStates, StartBlock, ConvolveBlock, Gather>;

// The caches that have the same window and head size share a KV pool.
struct PoolShape {
  size_t window, head_dim, heads;
};

struct Architecture {
  float logit_cap;  // 0 is off.
  std::vector<Operation> operations = {};
  std::vector<size_t> widths = {};  // x has this width after each operation.
  std::vector<Rope> ropes = {};
  std::vector<PoolShape> pools = {};
  size_t state_floats = 0, kept_floats = 0;  // A state slot, and each of its kept columns, has this many.
  size_t vocab_size = 0, feature_size = 0;
  size_t widest = 0;  // Neither x, as any operation's input, nor a router's scores are wider.
  std::vector<size_t> widest_buffers = {};
  size_t block_start = 0;  // StartBlock has this place, if there is one. It is never the first.

  bool is_recurrent() const { return kept_floats > 0; }
};

}  // namespace specphase
