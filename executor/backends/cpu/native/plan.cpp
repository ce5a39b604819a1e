#include "plan.h"

#include <algorithm>
#include <set>

#include "require.h"

namespace specphase {
namespace {

constexpr char kIncomplete[] = "a batch needs rows, a KV length and pages for every request";

Plan::InPool find_addresses(const KvPool& pool, size_t window, const std::vector<Plan::Request>& requests,
                            const std::vector<Integers>& tables) {
  require(tables.size() == requests.size(), kIncomplete);
  const size_t page_size = pool.page_size();
  Plan::InPool found;
  for (size_t i = 0; i < requests.size(); ++i) {
    const Plan::Request& request = requests[i];
    const size_t kv_len = checked_index(request.kv_len(), tables[i].size() * page_size + 1, "KV length");
    const size_t origin = request.origin(window);
    auto& [runs, value_offsets] = found.requests.emplace_back();
    value_offsets.reserve(kv_len - origin);
    for (size_t slot = origin, previous = 0; slot < kv_len;) {
      const size_t base = checked_index(tables[i][slot / page_size], pool.pages(), "page") * page_size;
      for (size_t place = base + slot % page_size; place < base + page_size && slot < kv_len;
           ++place, ++slot) {
        const size_t lane = place % kPanel;
        if (slot == origin || lane == 0 || place != previous + 1) {
          runs.push_back({slot - origin, pool.panel_offset(place), lane});
        }
        previous = place;
        value_offsets.push_back(pool.value_offset(place));
        if (slot >= request.first_slot) found.pool_slots.push_back(place);
      }
    }
  }
  return found;
}

void find_states(const StatePool& states, const Batch& batch, std::vector<Plan::Request>& requests) {
  require(batch.state_slots.size() == requests.size() &&
              (batch.frozen_at.empty() || batch.frozen_at.size() == requests.size()),
          "a recurrent model needs a state slot for every request");
  require(std::set(batch.state_slots.begin(), batch.state_slots.end()).size() == requests.size(),
          "two requests cannot share a state slot");
  for (size_t i = 0; i < requests.size(); ++i) {
    Plan::Request& request = requests[i];
    request.state_slot = checked_index(batch.state_slots[i], states.slots(), "state slot");
    if (batch.frozen_at.empty() || !batch.frozen_at[i]) continue;
    request.frozen_at = checked_index(*batch.frozen_at[i], request.tree_start + 1, "frozen length");
    checked_index(request.kv_len() - *request.frozen_at, states.kept_columns() + 1, "count of kept columns");
  }
}

}  // namespace

Storage::Storage(const Architecture& architecture, const std::map<size_t, size_t>& pages, size_t page_size,
                 size_t max_context, size_t state_slots, size_t kept_columns)
    : states(architecture, state_slots, kept_columns), max_context(max_context) {
  for (const auto& [window, head_dim, heads] : architecture.pools) {
    require(pages.count(window), "each window needs a count of pages");
    kv_pools.emplace_back(heads, head_dim, pages.at(window), page_size);
  }
}

Plan::Plan(const Architecture& architecture, std::shared_ptr<Storage> held, const Batch& batch)
    : storage(std::move(held)), has_trees(batch.tree_starts.has_value()), positions(batch.positions) {
  const size_t count = batch.rows.size();
  require(batch.kv_lens.size() == count && (!has_trees || batch.tree_starts->size() == count), kIncomplete);
  for (size_t i = 0; i < count; ++i) {
    const size_t kv_len = checked_index(batch.kv_lens[i], INT32_MAX, "KV length");
    const size_t own_rows = checked_index(batch.rows[i], kv_len + 1, "row count"),
                 first_slot = kv_len - own_rows;
    const size_t tree_start =
        has_trees ? checked_index((*batch.tree_starts)[i], first_slot + 1, "tree start") : first_slot;
    requests.push_back({rows(), own_rows, first_slot, tree_start, 0, std::nullopt});
  }
  for (size_t pool = 0; pool < architecture.pools.size(); ++pool) {
    const size_t window = architecture.pools[pool].window;
    require(batch.pages.count(window), kIncomplete);
    pools.push_back(find_addresses(storage->kv_pools[pool], window, requests, batch.pages.at(window)));
  }
  if (architecture.is_recurrent()) find_states(storage->states, batch, requests);
  if (positions) {
    require(positions->size() == rows(), "the batch needs one position for each row");
    for (const std::int64_t position : *positions) checked_index(position, storage->max_context, "position");
  }
}

RowMasks::RowMasks(const Plan& plan, const std::optional<Mask>& mask) {
  require(mask.has_value() == plan.has_trees, "a mask and tree starts must be given together");
  if (mask) {
    require(mask->rows == plan.rows(), "the mask needs one row for each row of the batch");
    branches_.reserve(mask->rows * mask->columns);
  }
  for (const Plan::Request& request : plan.requests) {
    for (size_t slot = request.first_slot; slot < request.kv_len(); ++slot) {
      masks_.push_back(mask ? trace_branch(*mask, masks_.size(), slot, request.tree_start)
                            : RowMask{slot, slot + 1, nullptr, 0});
      if (!plan.positions) checked_index(masks_.back().position, plan.storage->max_context, "position");
    }
  }
}

RowMasks::RowMasks(const Plan& plan, const RowMasks& whole, size_t window) {
  branches_.reserve(whole.branches_.size());
  for (const Plan::Request& request : plan.requests) {
    const size_t origin = request.origin(window);
    for (size_t row = request.first_row; row < request.first_row + request.rows; ++row) {
      const auto& [position, prefix, branch, ahead] = whole[row];
      masks_.push_back({position - origin, prefix - origin, branches_.data() + branches_.size(), ahead});
      for (size_t i = 0; prefix + i <= position; ++i) branches_.push_back(branch[i] - origin);
    }
  }
}

RowMasks::RowMasks(const Plan& plan, size_t window) {
  require(!plan.has_trees, "attention that is not causal cannot take a tree");
  for (const Plan::Request& request : plan.requests) {
    const size_t slots = request.kv_len() - request.origin(window);
    for (size_t ahead = request.rows; ahead-- > 0;) masks_.push_back({slots - 1, slots, nullptr, ahead});
  }
}

RowMask RowMasks::trace_branch(const Mask& mask, size_t row, size_t slot, size_t tree_start) {
  const std::uint8_t* cells = mask.cells + row * mask.columns;
  const size_t own = checked_index(slot - tree_start, mask.columns, "mask column");
  require(cells[own] && std::none_of(cells + own + 1, cells + mask.columns, [](auto cell) { return cell; }),
          "a row's own column must be the last that its mask sets");
  // Ancestors that already lie at their positions count as prefix, which rows can read together.
  size_t column = 0;
  while (column <= own && cells[column]) ++column;
  const size_t prefix = tree_start + column, first = branches_.size();
  for (; column <= own; ++column) {
    if (cells[column]) branches_.push_back(tree_start + column);
  }
  return {prefix + branches_.size() - first - 1, prefix, branches_.data() + first, 0};
}

}  // namespace specphase
