#include "recurrent_layers.h"

#include <algorithm>
#include <utility>

#include "tuning.h"

namespace specphase {
namespace {

// A task takes some channels of one request through all its steps.
void run(Context& context, const Convolve& convolve, const StatePool& states, const std::vector<Walk>& walks,
         Rows x, size_t width, Rows outputs) {
  const size_t channels = convolve.place.input_size, taps = convolve.weights.size() / channels;
  const size_t blocks = divide_up(channels, tuning::kConvolutionChannels);
  const size_t stride = taps + kPanel;  // Threads share no cache line.
  std::vector<const float*> windows(context.pool.threads() * stride);
  context.pool.each(walks.size() * blocks, [&](size_t task, size_t thread) {
    const Walk& walk = walks[task / blocks];
    const size_t first = task % blocks * tuning::kConvolutionChannels;
    const size_t count = std::min(tuning::kConvolutionChannels, channels - first);
    const Rows state{states.state(walk.state_slot, convolve.place) + first, channels};
    const Rows kept = states.kept(walk.state_slot, convolve.place);
    const float** const window = &windows[thread * stride];
    // Points at the inputs of the `taps` tokens that end with this step's.
    const auto look_back = [&](size_t step) {
      size_t tap = taps;
      for (; tap > 0 && step != kNone; step = walk.steps[step].previous) {
        window[--tap] = row_of(walk.steps[step].is_kept ? kept : x, walk.steps[step].input) + first;
      }
      for (size_t older = taps - 1; tap > 0;) window[--tap] = row_of(state, --older);
    };

    if (walk.starts_empty) {
      for (size_t tap = 0; tap + 1 < taps; ++tap) std::fill_n(row_of(state, tap), count, 0.f);
    }
    for (size_t step = 0; step < walk.steps.size(); ++step) {
      const size_t row = walk.steps[step].output;
      if (row == kNone) continue;
      look_back(step);
      context.kernels.recurrent->convolve(window, taps, &convolve.weights[first], channels, count,
                                          convolve.activation, row_of(outputs, row) + first);
      if (first + count == channels) {
        std::copy(row_of(x, row) + channels, row_of(x, row) + width, row_of(outputs, row) + channels);
      }
    }
    if (walk.advancing > 0) {
      look_back(walk.last_advancing());
      for (size_t tap = 1; tap < taps; ++tap) std::copy_n(window[tap], count, row_of(state, tap - 1));
    }
  });
}

// A task takes one value head of one request through all its steps.
void run(Context& context, const DeltaRule& rule, const StatePool& states, const std::vector<Walk>& walks,
         Rows x, Rows outputs) {
  const size_t heads = rule.value_heads, keys = rule.key_heads * rule.key_dim;
  const size_t state_floats = rule.key_dim * round_up(rule.value_dim, kStateColumnStep);
  const auto task_for = [&](const Walk& walk, size_t head) {
    const size_t key_head = rule.tiled ? head % rule.key_heads : head / (heads / rule.key_heads);
    DeltaTask task;
    task.steps = walk.steps.data();
    task.count = walk.steps.size();
    task.advancing = walk.advancing;
    task.versions = walk.versions;
    task.x = x;
    task.kept = states.kept(walk.state_slot, rule.place);
    task.outputs = {outputs.data ? outputs.data + head * rule.value_dim : nullptr, outputs.stride};
    task.query = key_head * rule.key_dim;
    task.key = keys + task.query;
    task.value = 2 * keys + head * rule.value_dim;
    task.b = 2 * keys + heads * rule.value_dim + head;
    task.a = task.b + heads;
    task.key_dim = rule.key_dim;
    task.value_dim = rule.value_dim;
    task.rate = rule.rates[head];
    task.time_bias = rule.time_biases[head];
    task.state = states.state(walk.state_slot, rule.place) + head * state_floats;
    return task;
  };

  const RecurrentKernels& kernels = *context.kernels.recurrent;
  size_t floats = 0;
  for (const Walk& walk : walks) floats = std::max(floats, kernels.delta_scratch_floats(task_for(walk, 0)));
  const Rows scratch = context.thread_scratch(floats);
  context.pool.each(walks.size() * heads, [&](size_t number, size_t thread) {
    const Walk& walk = walks[number / heads];
    const DeltaTask task = task_for(walk, number % heads);
    if (walk.starts_empty) std::fill_n(task.state, state_floats, 0.f);
    kernels.delta_rule(task, row_of(scratch, thread));
  });
}

}  // namespace

RecurrentLayers::RecurrentLayers(Context& context, const Plan& plan, const RowMasks& row_masks)
    : context_(context), plan_(plan), states_(plan.storage->states) {
  for (const Plan::Request& request : plan.requests) {
    walks_.emplace_back(request, row_masks, states_[request.state_slot]);
    for (size_t row = 0; request.frozen_at && row < request.rows; ++row)
      frozen_rows_.emplace_back(row, &request);
  }
  for (const Walk& walk : walks_) states_[walk.state_slot] = {};
}

void RecurrentLayers::apply(const Convolve& convolve, Rows x, size_t width, Rows outputs) const {
  run(context_, convolve, states_, walks_, x, width, outputs);
  keep_inputs(convolve.place, x);
}

void RecurrentLayers::apply(const DeltaRule& rule, Rows x, Rows outputs) const {
  run(context_, rule, states_, walks_, x, outputs);
  keep_inputs(rule.place, x);
}

// This comes after the layer, whose replay reads what the last round kept in the same columns.
void RecurrentLayers::keep_inputs(const StatePlace& place, Rows x) const {
  context_.pool.each(frozen_rows_.size(), [&](size_t task, size_t) {
    const auto [row, request] = frozen_rows_[task];
    const size_t column = request->first_slot + row - *request->frozen_at;
    std::copy_n(row_of(x, request->first_row + row), place.input_size,
                row_of(states_.kept(request->state_slot, place), column));
  });
}

std::vector<size_t> RecurrentLayers::finish() {
  std::vector<size_t> covered;
  for (size_t i = 0; i < walks_.size(); ++i) {
    const Plan::Request& request = plan_.requests[i];
    states_[request.state_slot].length = walks_[i].covered + (request.frozen_at ? 0 : request.rows);
    covered.push_back(walks_[i].covered);
  }
  return covered;
}

void replay_committed(Context& context, const Architecture& architecture, StatePool& states,
                      const Integers& slots) {
  std::vector<Walk> walks;
  for (const std::int64_t slot : slots) {
    if (!states[slot].committed.empty()) walks.emplace_back(slot, std::exchange(states[slot].committed, {}));
  }
  if (walks.empty()) return;
  for (const Operation& operation : architecture.operations) {
    if (const auto* const convolve = std::get_if<Convolve>(&operation))
      run(context, *convolve, states, walks, {}, 0, {});
    if (const auto* const rule = std::get_if<DeltaRule>(&operation))
      run(context, *rule, states, walks, {}, {});
  }
}

}  // namespace specphase
