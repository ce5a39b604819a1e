#include "state_pool.h"

#include <algorithm>

#include "require.h"
#include "tuning.h"

namespace specphase {

StatePool::StatePool(const Architecture& architecture, size_t slots, size_t kept_columns)
    : state_floats_(architecture.state_floats),
      kept_floats_(architecture.kept_floats),
      kept_columns_(kept_columns),
      states_(checked_product(slots, state_floats_ * sizeof(float))),
      kept_(checked_product(checked_product(slots, kept_columns), kept_floats_ * sizeof(float))),
      slots_(slots) {}

// The layout is [slot][recurrence][column], so the few columns that a round uses lie together.
Rows StatePool::kept(size_t slot, const StatePlace& place) const {
  float* const first = static_cast<float*>(kept_.data()) + (slot * kept_floats_ + place.kept) * kept_columns_;
  return {first, round_up(place.input_size, kPanel)};
}

void StatePool::commit(const Integers& slots, const Integers& paths, size_t depth, const Integers& lengths) {
  require(lengths.size() == slots.size() && paths.size() == slots.size() * depth,
          "a commit needs a path and a length for each slot");
  for (size_t i = 0; i < slots.size(); ++i) {
    checked_index(slots[i], slots_.size(), "state slot");
    const size_t length = checked_index(lengths[i], depth + 1, "path length");
    for (size_t j = 0; j < length; ++j) checked_index(paths[i * depth + j], kept_columns_, "kept column");
  }
  for (size_t i = 0; i < slots.size(); ++i) {
    Slot& slot = slots_[slots[i]];
    const auto path = paths.begin() + i * depth;
    slot.committed.insert(slot.committed.end(), path, path + lengths[i]);
    slot.length += lengths[i];
  }
}

void StatePool::copy(Context& context, const Integers& sources, const Integers& destinations) {
  // A task reads its stretch of every source before it writes any.
  const Rows held = context.thread_scratch(sources.size() * tuning::kTaskValues);
  context.pool.each(divide_up(state_floats_, tuning::kTaskValues), [&](size_t task, size_t thread) {
    const size_t first = task * tuning::kTaskValues,
                 count = std::min(tuning::kTaskValues, state_floats_ - first);
    float* const own = row_of(held, thread);
    for (size_t i = 0; i < sources.size(); ++i)
      std::copy_n(states_of(sources[i]) + first, count, own + i * count);
    for (size_t i = 0; i < sources.size(); ++i) {
      std::copy_n(own + i * count, count, states_of(destinations[i]) + first);
    }
  });
  std::vector<Slot> copies;
  for (const std::int64_t source : sources) copies.push_back(slots_[source]);
  for (size_t i = 0; i < copies.size(); ++i) slots_[destinations[i]] = copies[i];
}

}  // namespace specphase
