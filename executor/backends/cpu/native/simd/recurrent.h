// These are the kernels of recurrent layers: a causal convolution, and the gated delta rule.
//
// The columns of a head's state S never mix, so a narrow block of them takes many tokens while it is in the
// first-level cache. A token reads the state as it was, and then updates it:
//
//   u = beta * (v - decay * k @ S)      o = decay * q @ S + (k . q) * u      S = decay * S + outer(k, u)
//
// So a tree's leaves need no update, and an update shares its pass over the block with the next token's
// reads. Neither changes a bit, since a product with S is one chain down each column.
#pragma once

#include "../recurrent_kernels.h"
#include "vectors.h"

namespace specphase {
namespace {

void convolve(const float* const* taps, size_t count, const float* weights, size_t weight_stride,
              size_t channels, Activation activation, float* output) {
  for (size_t i = 0; i < channels; i += kLanes) {
    Floats sum{};
    for (size_t tap = 0; tap < count; ++tap) {
      const Floats weight = load_up_to(weights + tap * weight_stride + i, channels - i);
      sum = multiply_add(load_up_to(taps[tap] + i, channels - i), weight, sum);
    }
    store_up_to(output + i, channels - i, activated(activation, sum));
  }
}

// A block is [key_dim][kBlockColumns]. Two vectors give a pass enough work to hide its sums' latency.
constexpr size_t kBlockVectors = 2, kBlockColumns = kBlockVectors * kLanes;
static_assert(kStateColumnStep % kBlockColumns == 0);

constexpr float kLengthEps = 1e-6f;  // This is L2_EPS of operations.py.
// A smaller decay counts as 0. It would leave nothing of the state but subnormal numbers, which are slow.
constexpr float kLeastDecay = 1e-20f;

// A token's record has its normalised key at 0, and the rest at these offsets.
struct Record {
  explicit Record(const DeltaTask& task)
      : query(whole_lines(task.key_dim)),
        value(2 * query),
        decay(value + padded_to(task.value_dim, kStateColumnStep)),
        beta(decay + 1),
        key_times_query(decay + 2),
        size(decay + kPanel) {}

  size_t query, value, decay, beta, key_times_query, size;
};

void set_length(const float* source, size_t count, float length, float* destination) {
  const float scale =
      length / __builtin_sqrtf(sum_lanes(products_by_lane(source, source, count)) + kLengthEps);
  for (size_t i = 0; i < count; i += kLanes)
    store(destination + i, load_up_to(source + i, count - i) * scale);
}

void fill_record(const DeltaTask& task, const Step& step, float* record) {
  const Record at(task);
  const Rows& source = step.is_kept ? task.kept : task.x;
  const float* const inputs = source.data + step.input * source.stride;
  set_length(inputs + task.key, task.key_dim, 1, record);
  if (step.output != kNone) {
    const float length = 1 / __builtin_sqrtf(static_cast<float>(task.key_dim));
    set_length(inputs + task.query, task.key_dim, length, record + at.query);
    record[at.key_times_query] = sum_lanes(products_by_lane(record, record + at.query, task.key_dim));
  }
  __builtin_memcpy(record + at.value, inputs + task.value, task.value_dim * sizeof(float));
  for (size_t i = at.value + task.value_dim; i < at.decay; ++i) record[i] = 0;

  const float a = inputs[task.a] + task.time_bias;
  const float softplus = a > 20 ? a : __builtin_log1pf(__builtin_expf(a));
  const float decay = __builtin_expf(-task.rate * softplus);
  record[at.decay] = decay < kLeastDecay ? 0 : decay;
  record[at.beta] = 1 / (1 + __builtin_expf(-inputs[task.b]));
}

// A pass goes once over a block. It may apply one token's update, and then read the block for another token.
struct Pass {
  size_t key_dim;
  const float* source;
  float* destination;  // If this is null, there is no update.
  const float* updating_key;
  float decay;
  Floats u[kBlockVectors];
  const float *key, *query;  // Either may be null.
  Floats by_key[kBlockVectors], by_query[kBlockVectors];
  std::uintptr_t prefetch_at, prefetch_step;  // These are in bytes. The next block comes in meanwhile.
};

template <bool kUpdates, bool kReadsKey, bool kReadsQuery>
__attribute__((noinline)) void run_pass(Pass& shared) {
  Pass pass = shared;  // No store to the state can change a copy, so its fields stay in registers.
  const Floats decay = splat(pass.decay);
  Floats by_key[kBlockVectors] = {}, by_query[kBlockVectors] = {};
  for (size_t i = 0; i < pass.key_dim; ++i, pass.prefetch_at += pass.prefetch_step) {
    prefetch(nullptr, pass.prefetch_at);
    const Floats updating_key = splat(kUpdates ? pass.updating_key[i] : 0);
    const Floats key = splat(kReadsKey ? pass.key[i] : 0), query = splat(kReadsQuery ? pass.query[i] : 0);
    UNROLLED for (size_t vector = 0; vector < kBlockVectors; ++vector) {
      const size_t place = i * kBlockColumns + vector * kLanes;
      Floats state = load(pass.source + place);
      if constexpr (kUpdates) {
        state = multiply_add(updating_key, pass.u[vector], state * decay);
        store(pass.destination + place, state);
      }
      if constexpr (kReadsKey) by_key[vector] = multiply_add(state, key, by_key[vector]);
      if constexpr (kReadsQuery) by_query[vector] = multiply_add(state, query, by_query[vector]);
    }
  }
  shared.prefetch_at = pass.prefetch_at;
  UNROLLED for (size_t vector = 0; vector < kBlockVectors; ++vector) {
    shared.by_key[vector] = by_key[vector];
    shared.by_query[vector] = by_query[vector];
  }
}

void run(Pass& pass) {
  if (pass.query) {
    pass.destination ? run_pass<true, true, true>(pass) : run_pass<false, true, true>(pass);
  } else if (pass.key) {
    pass.destination ? run_pass<true, true, false>(pass) : run_pass<false, true, false>(pass);
  } else if (pass.destination) {
    run_pass<true, false, false>(pass);
  }
}

// Takes the block that starts at `column` through `count` steps. `versions` has a block for each from 1 on.
void walk_block(const DeltaTask& task, size_t column, const Step* steps, size_t count, const float* records,
                float* versions) {
  const Record at(task);
  const size_t block_floats = task.key_dim * kBlockColumns;
  float* const own = task.state + column * task.key_dim;
  const auto version = [&](size_t number) { return number ? versions + (number - 1) * block_floats : own; };
  Pass pass{};
  pass.key_dim = task.key_dim;
  pass.prefetch_at = reinterpret_cast<std::uintptr_t>(own + block_floats);
  pass.prefetch_step = divide_up(kBlockColumns * sizeof(float), count + 1);

  for (const Step* step = steps; step < steps + count; ++step, records += at.size) {
    if (!pass.destination) pass.source = version(step->from);
    pass.key = records;
    pass.query = step->output == kNone ? nullptr : records + at.query;
    run(pass);

    pass.decay = records[at.decay];
    UNROLLED for (size_t vector = 0; vector < kBlockVectors; ++vector) {
      const size_t first = column + vector * kLanes;
      const Floats value = load(records + at.value + first);
      pass.u[vector] = (value - pass.by_key[vector] * pass.decay) * records[at.beta];
      if (!pass.query || first >= task.value_dim) continue;
      store_up_to(task.outputs.data + step->output * task.outputs.stride + first, task.value_dim - first,
                  pass.by_query[vector] * pass.decay + pass.u[vector] * records[at.key_times_query]);
    }
    pass.source = version(step->from);
    pass.destination = step->to == kNone ? nullptr : version(step->to);
    pass.updating_key = records;
  }
  pass.key = pass.query = nullptr;
  run(pass);
}

size_t version_floats(const DeltaTask& task) { return (task.versions - 1) * task.key_dim * kBlockColumns; }

size_t delta_scratch_floats(const DeltaTask& task) {
  const size_t records = lesser(task.advancing, tuning::kDeltaTokens) + task.count - task.advancing;
  return version_floats(task) + records * Record(task).size;
}

void delta_rule(const DeltaTask& task, float* scratch) {
  float* const records = scratch + version_floats(task);
  for (size_t begin = 0, end; begin < task.count; begin = end) {
    // A tree is never cut, since the blocks take turns in the scratch versions.
    end = begin + tuning::kDeltaTokens < task.advancing ? begin + tuning::kDeltaTokens : task.count;
    for (size_t step = begin; step < end; ++step) {
      fill_record(task, task.steps[step], records + (step - begin) * Record(task).size);
    }
    for (size_t column = 0; column < task.value_dim; column += kBlockColumns) {
      walk_block(task, column, task.steps + begin, end - begin, records, scratch);
    }
  }
}

constexpr RecurrentKernels recurrent_table() { return {convolve, delta_scratch_floats, delta_rule}; }

}  // namespace
}  // namespace specphase
