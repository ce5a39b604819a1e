#include "program.h"

#include <algorithm>

#include "experts.h"
#include "recurrent_layers.h"
#include "require.h"

namespace specphase {

void Program::allocate(const std::map<size_t, size_t>& pages, size_t page_size, size_t max_context,
                       size_t state_slots, size_t kept_columns) {
  const auto held = context_->pool.lock();
  storage_ = lender_ ? static_cast<const Program*>(lender_)->storage()
                     : std::make_shared<Storage>(architecture_, pages, page_size, max_context, state_slots,
                                                 kept_columns);
}

const std::shared_ptr<Storage>& Program::storage() const {
  require(storage_ != nullptr, "the KV pool is not allocated");
  return storage_;
}

void Program::move(const Integers& sources, const Integers& destinations,
                   const std::vector<size_t>& windows) {
  const auto held = context_->pool.lock();
  std::deque<KvPool>& pools = storage()->kv_pools;
  for (size_t pool = 0; pool < pools.size(); ++pool) {
    if (std::count(windows.begin(), windows.end(), architecture_.pools[pool].window)) {
      pools[pool].move(sources, destinations, context_->pool);
    }
  }
}

void Program::commit(const Integers& slots, const Integers& paths, size_t depth, const Integers& lengths) {
  const auto held = context_->pool.lock();
  storage()->states.commit(slots, paths, depth, lengths);
}

void Program::copy_states(const Integers& sources, const Integers& destinations) {
  const auto held = context_->pool.lock();
  StatePool& states = storage()->states;
  require(sources.size() == destinations.size(), "a copy needs one destination for each source");
  for (const std::int64_t slot : sources) checked_index(slot, states.slots(), "source slot");
  for (const std::int64_t slot : destinations) checked_index(slot, states.slots(), "destination slot");
  replay_committed(*context_, architecture_, states, sources);
  states.copy(*context_, sources, destinations);
}

Plan Program::plan(const Batch& batch) const {
  const auto held = context_->pool.lock();
  return Plan(architecture_, storage(), batch);
}

void Program::check_states(const States& states, size_t rows) const {
  const auto* const take = std::get_if<TakeStates>(&architecture_.operations.front());
  if (architecture_.block_start && !states.are_features)
    return require(!states.width, "a block takes no states");
  if (!take) return require(states.width == 0, "only a head takes states");
  const bool projects = states.are_features && take->projection;
  const size_t width = projects ? take->projection->inputs : architecture_.widths.front();
  require(states.rows == rows && states.width == width, "states must be [rows, state size]");
}

Report Program::run(const Plan& plan, const Integers& tokens, const std::optional<Mask>& mask,
                    const Integers& logit_rows, const States& states, const Outputs& outputs,
                    const Exchange& exchange) {
  const auto held = context_->pool.lock();
  require(keeps_logit_rows_ && (ends_with<Linear>() || ends_with<CheapHead>()),
          "the operations must include KeepLogitRows and end with a Linear");
  require(plan.storage == storage_, "the plan was made for another KV pool");
  require(tokens.size() == plan.rows(), "the batch needs one token for each row");
  require(outputs.logit_rows == logit_rows.size() && outputs.logits.stride == width_,
          "logits must be [logit_rows, vocabulary]");
  require(outputs.features.stride == architecture_.feature_size &&
              (architecture_.feature_size == 0 || outputs.feature_rows == plan.rows()),
          "features must be [rows, feature size]");
  check_states(states, plan.rows());
  for (const std::int64_t token : tokens) checked_index(token, architecture_.vocab_size, "token");
  for (const std::int64_t row : logit_rows) checked_index(row, plan.rows(), "logit row");
  for (const size_t place : mixtures_) {
    require(exchange.dispatch || !std::get<Mixture>(architecture_.operations[place]).is_sharded(),
            "sharded experts need an exchange");
  }
  for (const Operation& operation : architecture_.operations) {
    require(exchange.gather || !std::holds_alternative<Gather>(operation), "Gather needs the other ranks");
  }
  const RowMasks row_masks(plan, mask);
  return forward(*context_, architecture_, {plan, row_masks, tokens, logit_rows, states, exchange}, outputs);
}

void Program::run_experts(size_t mixture, Rows x, const Integers& experts, Rows outputs) {
  const auto held = context_->pool.lock();
  const size_t place = mixtures_[checked_index(mixture, mixtures_.size(), "mixture")];
  const Mixture& own = std::get<Mixture>(architecture_.operations[place]);
  require(x.stride == own.width() && outputs.stride == x.stride, "experts take rows of the hidden width");
  for (const std::int64_t expert : experts) {
    require(expert >= 0 && static_cast<size_t>(expert) - own.first < own.experts.size(),
            "this rank does not hold the expert");
  }
  apply_experts(*context_, own, x, experts, 1, outputs);
}

}  // namespace specphase
