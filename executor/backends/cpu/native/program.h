// A program is a built model with its KV and its states. It checks every call, so kernels need not.
#pragma once

#include "builder.h"
#include "forward.h"

namespace specphase {

class Program : public Builder {
 public:
  using Builder::Builder;

  // `pages` has a count for each window. Here and below, 0 stands for no window.
  void allocate(const std::map<size_t, size_t>& pages, size_t page_size, size_t max_context,
                size_t state_slots, size_t kept_columns);
  // Copies KV in the caches of these windows.
  void move(const Integers& sources, const Integers& destinations, const std::vector<size_t>& windows);
  void commit(const Integers& slots, const Integers& paths, size_t depth, const Integers& lengths);
  void copy_states(const Integers& sources, const Integers& destinations);

  Plan plan(const Batch& batch) const;
  Report run(const Plan& plan, const Integers& tokens, const std::optional<Mask>& mask,
             const Integers& logit_rows, const States& states, const Outputs& outputs,
             const Exchange& exchange);
  // Row i of `outputs` becomes that of expert `experts[i]`, which this rank holds, for row i of `x`.
  void run_experts(size_t mixture, Rows x, const Integers& experts, Rows outputs);

 private:
  const std::shared_ptr<Storage>& storage() const;
  void check_states(const States& states, size_t rows) const;
};

}  // namespace specphase
