// One back end's models and sampler share a context.
#pragma once

#include <string>
#include <vector>

#include "instruction_sets.h"
#include "memory.h"
#include "thread_pool.h"

namespace specphase {

using Integers = std::vector<std::int64_t>;

struct Context {
  Context(const std::string& instruction_set, size_t threads)
      : kernels(kernels_for(instruction_set)), pool(threads) {}

  // Gives [threads][floats], which are valid for one stage.
  Rows thread_scratch(size_t floats) {
    const size_t stride = round_up(floats, kPanel);
    return {scratch.reserve(pool.threads() * stride), stride};
  }

  void close() {
    pool.close();
    const auto held = pool.lock();
    activations = {};
    expert_activations = {};
    expert_outputs = {};
    scratch = {};
  }

  const Kernels& kernels;
  ThreadPool pool;
  Buffer activations, expert_activations, expert_outputs, scratch;  // The pool's lock guards them.
};

inline float* row_of(Rows rows, size_t row) { return rows.data + row * rows.stride; }

// A stride is an odd number of cache lines, so that a tile's rows do not compete for one cache set.
inline size_t stride_for(size_t width) { return round_up(width, kPanel) | kPanel; }
inline size_t operand_stride_for(size_t width) { return stride_for(round_up(width, kUnitInputs)); }

}  // namespace specphase
