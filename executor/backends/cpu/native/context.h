// What one back end's models and sampler share.
#pragma once

#include <string>

#include "instruction_sets.h"
#include "memory.h"
#include "thread_pool.h"

namespace specphase {

struct Context {
  Context(const std::string& instruction_set, size_t threads)
      : kernels(kernels_for(instruction_set)), pool(threads) {}

  // [threads][floats], valid for one stage.
  Rows thread_scratch(size_t floats) {
    const size_t stride = round_up(floats, kPanel);
    return {scratch.reserve(pool.threads() * stride), stride};
  }

  void close() {
    pool.close();
    const auto held = pool.lock();
    activations = {};
    scratch = {};
  }

  const Kernels& kernels;
  ThreadPool pool;
  Buffer activations, scratch;  // Guarded by the pool's lock.
};

inline float* row_of(Rows rows, size_t row) { return rows.data + row * rows.stride; }

}  // namespace specphase
