// A plan checks a batch's lengths and pages, and turns them into addresses. See executor/backends/batch.py.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "kv_pool.h"
#include "state_pool.h"

namespace specphase {

// A model keeps this for its requests from one forward to the next.
struct Storage {
  // `pages` has a count for each window, where 0 stands for none.
  Storage(const Architecture& architecture, const std::map<size_t, size_t>& pages, size_t page_size,
          size_t max_context, size_t state_slots, size_t kept_columns);

  std::deque<KvPool> kv_pools;  // They are in the order of the architecture's.
  StatePool states;
  size_t max_context;
};

struct Batch {
  Integers rows, kv_lens;
  std::map<size_t, std::vector<Integers>> pages;  // Each window has a table for each request.
  std::optional<Integers> tree_starts;
  Integers state_slots;
  std::vector<std::optional<std::int64_t>> frozen_at;
  std::optional<Integers> positions;
};

struct Plan {
  struct Request {
    size_t first_row, rows, first_slot;
    size_t tree_start;  // Without a tree, this is the first slot.
    size_t state_slot;
    std::optional<size_t> frozen_at;

    size_t kv_len() const { return first_slot + rows; }
    // No row sees a slot before this one, so attention counts slots and positions from here.
    size_t origin(size_t window) const {
      return window && tree_start >= window ? tree_start + 1 - window : 0;
    }
  };

  // These find one request's KV in one pool, from its origin on.
  struct Addresses {
    std::vector<KeyRun> runs;
    std::vector<size_t> value_offsets;
  };

  struct InPool {
    std::vector<Addresses> requests;
    std::vector<size_t> pool_slots;  // [rows]. Each row's KV goes here.
  };

  Plan(const Architecture& architecture, std::shared_ptr<Storage> storage, const Batch& batch);

  size_t rows() const { return requests.empty() ? 0 : requests.back().first_row + requests.back().rows; }

  std::shared_ptr<Storage> storage;
  bool has_trees;
  std::vector<Request> requests;
  std::vector<InPool> pools;
  std::optional<Integers> positions;  // [rows]. Rope turns by these, if they are given.
};

struct Mask {
  const std::uint8_t* cells;  // [rows][columns]
  size_t rows, columns;
};

// These say what each row sees, which a tree's mask settles only at run time.
class RowMasks {
 public:
  RowMasks(const Plan& plan, const std::optional<Mask>& mask);
  // Counts from each request's origin for the window.
  RowMasks(const Plan& plan, const RowMasks& whole, size_t window);
  // Does the same without causality: each row sees up to its request's last.
  RowMasks(const Plan& plan, size_t window);
  RowMasks(const RowMasks&) = delete;

  const RowMask& operator[](size_t row) const { return masks_[row]; }

 private:
  RowMask trace_branch(const Mask& mask, size_t row, size_t slot, size_t tree_start);

  std::vector<RowMask> masks_;
  std::vector<size_t> branches_;  // The masks point into it, so it must never move.
};

}  // namespace specphase
