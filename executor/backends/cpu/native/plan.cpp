#include "plan.h"

#include <algorithm>

#include "require.h"

namespace specphase {

Plan::Plan(std::shared_ptr<KvPool> pool, const Batch& batch)
    : kv_pool(std::move(pool)), has_trees(batch.tree_starts.has_value()) {
  const size_t count = batch.rows.size(), page_size = kv_pool->page_size();
  require(batch.kv_lens.size() == count && batch.pages.size() == count &&
              (!has_trees || batch.tree_starts->size() == count),
          "a batch needs rows, a KV length and pages for every request");
  for (size_t i = 0; i < count; ++i) {
    const Integers& pages = batch.pages[i];
    const size_t kv_len = checked_index(batch.kv_lens[i], pages.size() * page_size + 1, "KV length");
    Request& request = requests.emplace_back();
    request.first_row = rows();
    request.rows = checked_index(batch.rows[i], kv_len + 1, "row count");
    request.first_slot = kv_len - request.rows;
    if (has_trees) {
      request.tree_start = checked_index((*batch.tree_starts)[i], request.first_slot + 1, "tree start");
    }
    request.value_offsets.reserve(kv_len);
    size_t previous = 0;
    for (size_t page = 0, slot = 0; slot < kv_len; ++page) {
      const size_t base = checked_index(pages[page], kv_pool->pages(), "page") * page_size;
      for (size_t pool_slot = base; pool_slot < base + page_size && slot < kv_len; ++pool_slot, ++slot) {
        const size_t lane = pool_slot % kPanel;
        if (slot == 0 || lane == 0 || pool_slot != previous + 1) {
          request.runs.push_back({slot, kv_pool->panel_offset(pool_slot), lane});
        }
        previous = pool_slot;
        request.value_offsets.push_back(kv_pool->value_offset(pool_slot));
        if (slot >= request.first_slot) pool_slots.push_back(pool_slot);
      }
    }
  }
}

RowMasks::RowMasks(const Plan& plan, const std::optional<Mask>& mask, size_t max_context) {
  require(mask.has_value() == plan.has_trees, "a mask and tree starts must be given together");
  if (mask) {
    require(mask->rows == plan.rows(), "the mask needs one row for each row of the batch");
    branches_.reserve(mask->rows * mask->columns);  // The masks point into it, so it must never move.
  }
  for (const Plan::Request& request : plan.requests) {
    for (size_t slot = request.first_slot; slot < request.first_slot + request.rows; ++slot) {
      masks_.push_back(mask ? trace_branch(*mask, masks_.size(), slot, request.tree_start)
                            : RowMask{slot, slot + 1, nullptr});
      checked_index(masks_.back().position, max_context, "position");
    }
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
  return {prefix + branches_.size() - first - 1, prefix, branches_.data() + first};
}

}  // namespace specphase
