// A plan checks a batch's lengths and pages, and turns them into addresses. See executor/backends/batch.py.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kv_pool.h"

namespace specphase {

using Integers = std::vector<std::int64_t>;

struct Batch {
  Integers rows, kv_lens;
  std::vector<Integers> pages;
  std::optional<Integers> tree_starts;
};

struct Plan {
  struct Request {
    size_t first_row, rows, first_slot, tree_start;
    std::vector<KeyRun> runs;
    std::vector<size_t> value_offsets;  // [kv_len]
  };

  Plan(std::shared_ptr<KvPool> pool, const Batch& batch);

  size_t rows() const { return pool_slots.size(); }

  std::shared_ptr<KvPool> kv_pool;
  bool has_trees;
  std::vector<Request> requests;
  std::vector<size_t> pool_slots;  // [rows]. Each row's KV goes here.
};

struct Mask {
  const std::uint8_t* cells;  // [rows][columns]
  size_t rows, columns;
};

// These say what each row sees, which a tree's mask settles only at run time.
class RowMasks {
 public:
  RowMasks(const Plan& plan, const std::optional<Mask>& mask, size_t max_context);
  RowMasks(const RowMasks&) = delete;

  const RowMask& operator[](size_t row) const { return masks_[row]; }

 private:
  RowMask trace_branch(const Mask& mask, size_t row, size_t slot, size_t tree_start);

  std::vector<RowMask> masks_;
  std::vector<size_t> branches_;
};

}  // namespace specphase
