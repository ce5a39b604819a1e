// A walk lists the tokens that one request's recurrent states take in a forward. Every layer follows it.
#pragma once

#include "plan.h"
#include "recurrent_kernels.h"

namespace specphase {

// It starts with what was committed, and with the rows of a request that advances. A frozen request's tree
// comes after that, depth first.
struct Walk {
  // This walk only replays what was committed.
  Walk(size_t state_slot, const std::vector<size_t>& committed);
  Walk(const Plan::Request& request, const RowMasks& row_masks, const StatePool::Slot& slot);

  size_t state_slot;
  bool starts_empty = false;
  size_t covered = 0;  // The slot covers this many tokens before the rows.
  std::vector<Step> steps;
  size_t advancing = 0;  // This many steps change the request's own state.
  size_t versions = 1;

  // This is the last step that changes the request's own state, or kNone.
  size_t last_advancing() const { return advancing ? advancing - 1 : kNone; }

 private:
  void advance(bool is_kept, size_t input, size_t output);
  void branch(const Plan::Request& request, const RowMasks& row_masks);
};

}  // namespace specphase
