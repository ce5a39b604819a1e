// The pool holds the recurrent states of each request in float32, addressed by state slot.
#pragma once

#include "context.h"
#include "operations.h"

namespace specphase {

class StatePool {
 public:
  struct Slot {
    size_t length = 0;  // It covers this many tokens, counting those of `committed`.
    // The states have yet to take these kept columns. The next forward replays them, when it has each head's
    // state in the cache anyway.
    std::vector<size_t> committed;
  };

  StatePool(const Architecture& architecture, size_t slots, size_t kept_columns);

  size_t slots() const { return slots_.size(); }
  size_t kept_columns() const { return kept_columns_; }
  Slot& operator[](size_t slot) { return slots_[slot]; }

  float* state(size_t slot, const StatePlace& place) const { return states_of(slot) + place.state; }
  // Gives [kept columns][input size].
  Rows kept(size_t slot, const StatePlace& place) const;

  // `paths` is [slots][depth], of which each slot takes its first `lengths`.
  void commit(const Integers& slots, const Integers& paths, size_t depth, const Integers& lengths);
  // The slots are checked, and the sources have replayed what was committed.
  void copy(Context& context, const Integers& sources, const Integers& destinations);

 private:
  float* states_of(size_t slot) const { return static_cast<float*>(states_.data()) + slot * state_floats_; }

  size_t state_floats_, kept_floats_, kept_columns_;
  Mapping states_, kept_;
  std::vector<Slot> slots_;
};

}  // namespace specphase
