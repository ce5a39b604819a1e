#include "kv_pool.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace specphase {
namespace {

// Rounds to nearest, and ties to even.
Pair to_bfloat16(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

Pair to_pair(float first, float second) { return to_bfloat16(first) | to_bfloat16(second) << 16; }

size_t count_slots(size_t pages, size_t page_size) {
  const size_t slots = checked_product(pages, page_size);
  require(slots > 0 && slots <= PTRDIFF_MAX, "a KV pool needs from 1 to 2^63 - 1 slots");
  return slots;
}

}  // namespace

KvPool::KvPool(size_t heads, size_t head_dim, size_t pages, size_t page_size)
    : heads_(heads),
      pairs_(head_dim / 2),
      pages_(pages),
      page_size_(page_size),
      slots_(count_slots(pages, page_size)),
      memory_(checked_product(round_up(slots_, kChunk), checked_product(heads, 2 * pairs_ * sizeof(Pair)))) {}

void KvPool::write(size_t head, size_t slot, const float* key, const float* value) {
  Pair* const lane = key_lane(head, slot);
  Pair* const row = values(head) + value_offset(slot);
  for (size_t i = 0; i < pairs_; ++i) lane[i * kPanel] = to_pair(key[2 * i], key[2 * i + 1]);
  for (size_t i = 0; i < pairs_; ++i) row[i] = to_pair(value[i], value[i + pairs_]);
}

void KvPool::move(const Integers& sources, const Integers& destinations, ThreadPool& pool) {
  require(sources.size() == destinations.size(), "a move needs one destination for each source");
  std::vector<std::pair<size_t, size_t>> moves;
  for (size_t i = 0; i < sources.size(); ++i) {
    const size_t source = checked_index(sources[i], slots_, "source slot");
    const size_t destination = checked_index(destinations[i], slots_, "destination slot");
    if (source != destination) moves.emplace_back(source, destination);
  }
  if (moves.empty()) return;

  const size_t stride = moves.size() * 2 * pairs_ + kPanel;  // Threads share no cache line.
  std::vector<Pair> held(pool.threads() * stride);           // [threads][moves][key, value][pairs]
  pool.each(heads_, [&](size_t head, size_t thread) {
    Pair* next = held.data() + thread * stride;
    for (const auto& move : moves) {
      const Pair* lane = key_lane(head, move.first);
      for (size_t i = 0; i < pairs_; ++i) *next++ = lane[i * kPanel];
      next = std::copy_n(values(head) + value_offset(move.first), pairs_, next);
    }
    next = held.data() + thread * stride;
    for (const auto& move : moves) {
      Pair* lane = key_lane(head, move.second);
      for (size_t i = 0; i < pairs_; ++i) lane[i * kPanel] = *next++;
      std::copy_n(next, pairs_, values(head) + value_offset(move.second));
      next += pairs_;
    }
  });
}

}  // namespace specphase
