// The pool holds keys and values in bfloat16, addressed by pool slot: page * page_size + offset.
#pragma once

#include <vector>

#include "context.h"

namespace specphase {

// The layout is [chunk][cache, KV head][keys, values], whatever the page size. A head's slots are
// contiguous within a chunk, and only the chunks in use are ever committed. Keys are panels with one slot
// per lane, so the matrix kernel scores them. A value's pair i holds dimensions i and i + head_dim / 2.
class KvPool {
 public:
  // `heads` counts the KV heads of all its caches.
  KvPool(size_t heads, size_t head_dim, size_t pages, size_t page_size);

  size_t pages() const { return pages_; }
  size_t page_size() const { return page_size_; }

  Pair* keys(size_t head) const { return static_cast<Pair*>(memory_.data()) + 2 * head * kChunk * pairs_; }
  Pair* values(size_t head) const { return keys(head) + kChunk * pairs_; }
  size_t value_offset(size_t slot) const {
    return (slot / kChunk * 2 * heads_ * kChunk + slot % kChunk) * pairs_;
  }
  size_t panel_offset(size_t slot) const { return value_offset(slot - slot % kPanel); }

  // `key` and `value` are [head_dim].
  void write(size_t head, size_t slot, const float* key, const float* value);
  void move(const Integers& sources, const Integers& destinations, ThreadPool& pool);

 private:
  static constexpr size_t kChunk = 256;  // A chunk has this many slots.

  Pair* key_lane(size_t head, size_t slot) const { return keys(head) + panel_offset(slot) + slot % kPanel; }

  size_t heads_, pairs_, pages_, page_size_, slots_;
  Mapping memory_;
};

}  // namespace specphase
