// Takes the recurrent states of one forward's requests through their walks, a layer at a time.
#pragma once

#include "walk.h"

namespace specphase {

class RecurrentLayers {
 public:
  // Until `finish`, the slots cover nothing, so that a forward that fails halfway leaves no trusted state.
  RecurrentLayers(Context& context, const Plan& plan, const RowMasks& row_masks);

  // Each fills `outputs` from `x`. A convolution passes on the rest of x's `width` columns.
  void apply(const Convolve& convolve, Rows x, size_t width, Rows outputs) const;
  void apply(const DeltaRule& rule, Rows x, Rows outputs) const;

  // Gives the tokens that each request's slot covered as the forward began.
  std::vector<size_t> finish();

 private:
  void keep_inputs(const StatePlace& place, Rows x) const;

  Context& context_;
  const Plan& plan_;
  StatePool& states_;
  std::vector<Walk> walks_;  // [requests]
  std::vector<std::pair<size_t, const Plan::Request*>> frozen_rows_;
};

// Brings the slots' states up to their lengths, without a forward.
void replay_committed(Context& context, const Architecture& architecture, StatePool& states,
                      const Integers& slots);

}  // namespace specphase
