// Each instruction set provides these kernels for recurrent layers. As in kernels.h, this is plain data only.
#pragma once

#include "kernels.h"

namespace specphase {

constexpr size_t kNone = ~size_t{0};

// A step takes a state through one token. It reads version `from` and writes version `to`. Version 0 is the
// request's own state, and the others are scratch.
struct Step {
  bool is_kept;     // The token's inputs lie in a kept column, and not in a row of x.
  size_t input;     // This is that column or row.
  size_t output;    // This row takes the result, unless it is kNone.
  size_t previous;  // This step took the token before. It is kNone if the state already covers that token.
  size_t from, to;  // `to` is kNone for a leaf. Otherwise the next step, if there is one, reads that version.
};

// A head's state is [key_dim][value_dim rounded up to this], in an order that only the kernel knows.
constexpr size_t kStateColumnStep = 32;

// A task takes one value head of one request through its steps.
struct DeltaTask {
  const Step* steps;
  size_t count, advancing;  // The first `advancing` steps go from version 0 to version 0.
  size_t versions;
  Rows x, kept, outputs;
  size_t query, key, value, b, a;  // The head's inputs start at these columns of `x` and of `kept`.
  size_t key_dim, value_dim;
  float rate, time_bias;
  float* state;
};

struct RecurrentKernels {
  // output = activation(the sum of each of `taps` times its row of `weights`). All are [channels].
  void (*convolve)(const float* const* taps, size_t count, const float* weights, size_t weight_stride,
                   size_t channels, Activation activation, float* output);

  size_t (*delta_scratch_floats)(const DeltaTask& task);
  void (*delta_rule)(const DeltaTask& task, float* scratch);
};

}  // namespace specphase
