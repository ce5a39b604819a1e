// The queries that share a KV head attend together. A score depends on its query and key alone; every sum
// over keys runs in position order from the first key that the query sees.
#pragma once

#include "linear.h"
#include "rowwise.h"

namespace specphase {
namespace {

// The parts of a task's scratch begin at these offsets, in floats.
struct ScratchLayout {
  ScratchLayout(size_t queries, size_t head_dim, size_t slots)
      : half_stride(whole_lines(head_dim / 2)),
        score_stride(whole_lines(slots + kPanel) | kPanel),  // Odd line counts spread over cache sets.
        sums(queries * 2 * half_stride),
        dots(2 * sums),
        totals(dots + queries * kGroupOutputs + kPanel),
        scores(totals + whole_lines(queries)),
        size(scores + queries * score_stride) {}

  size_t half_stride, score_stride;
  // The encoded queries come first: [queries][2 * half_stride].
  size_t sums;    // [queries][2][half_stride]
  size_t dots;    // [queries][kGroupOutputs]
  size_t totals;  // [queries]
  size_t scores;  // [queries][score_stride]
  size_t size;
};

size_t attention_scratch_floats(size_t queries, size_t head_dim, size_t slots) {
  return ScratchLayout(queries, head_dim, slots).size;
}

size_t first_position(const RowMask& mask, size_t window) {
  const size_t own = mask.position - mask.ahead;
  return window && own >= window ? own + 1 - window : 0;
}

// Fills scores[query][slot] from `first_slot` on. A panel's other lanes may hold anything: lanes never mix.
void score_keys(const AttentionTask& task, size_t first_slot, Rows queries, float* dots, Rows scores) {
  const size_t count = task.rows * task.group, lines = task.head_dim / 2;
  size_t begin = 0;
  while (begin + 1 < task.run_count && task.runs[begin + 1].slot <= first_slot) ++begin;
  size_t end = begin;
  while (end < task.run_count && task.runs[end].slot < task.slots) ++end;

  for (size_t run = begin; run < end; run += kStreams) {
    const Pair* panels[kStreams];
    for (size_t stream = 0; stream < kStreams; ++stream) {
      panels[stream] = task.keys + task.runs[lesser(run + stream, end - 1)].panel_offset;
    }
    // Prefetch the next panels, which are usually spaced like these, and after the last the first values.
    const Pair* next = run + kStreams < end ? task.keys + task.runs[run + kStreams].panel_offset
                                            : task.values + task.value_offsets[first_slot];
    multiply_panels(panels, lines, lines, (next - panels[0]) * sizeof(Pair), queries, count, dots);
    for (size_t stream = 0; stream < lesser(kStreams, end - run); ++stream) {
      const KeyRun& keys = task.runs[run + stream];
      // Copies a whole panel's width; the next run overwrites what did not belong to this one.
      for (size_t query = 0; query < count; ++query) {
        const float* source = dots + query * kGroupOutputs + stream * kPanel + keys.lane;
        float* destination = scores.data + query * scores.stride + keys.slot;
  UNROLLED for (size_t i = 0; i < kPanel; i += kLanes) store(destination + i, load(source + i));
      }
    }
  }
}

// Turns dot products into unnormalised softmax weights and returns their sum, with the sink's, if any.
float exponentiate(float* scores, size_t count, const AttentionSettings& settings, const float* sink) {
  for (size_t i = 0; i < count; i += kLanes) {
    Floats score = load(scores + i) * settings.scale;
    if (settings.soft_cap > 0) score = capped(score, settings.soft_cap);
    store(scores + i, score);
  }
  // The row has room for one more vector, and keys at -inf weigh nothing.
  store(scores + count, splat(-kInfinity));
  const size_t padded = padded_to(count, kLanes);
  float top = maximum(scores, padded);
  if (sink && *sink > top) top = *sink;
  Floats totals{};
  for (size_t i = 0; i < padded; i += kLanes) {
    const Floats weight = exponential(load(scores + i) - top);
    store(scores + i, weight);
    totals += weight;
  }
  return sum_lanes(totals) + (sink ? exponential(splat(*sink - top))[0] : 0);
}

struct Values {
  const Pair* base;
  const size_t* offsets;  // [count]
  size_t count, pairs;
};

// Adds weights[kQueries][count] @ values to sums[kQueries][2][stride], for kVectors from `pair` on.
// Lanes past a value's end read its neighbour and land in padding.
template <size_t kQueries, size_t kVectors>
__attribute__((noinline)) void weigh_tile(const Values& values, size_t pair, Rows weights, Rows sums) {
  Floats tile[2 * kQueries][kVectors];
  UNROLLED for (size_t half = 0; half < 2 * kQueries; ++half) {
    UNROLLED for (size_t vector = 0; vector < kVectors; ++vector) {
      tile[half][vector] = load(sums.data + half * sums.stride + pair + vector * kLanes);
    }
  }
  const size_t distance = tuning::kValueBlockKeys * values.pairs * sizeof(Pair);
  size_t key = 0;
  do {
    const Pair* value = values.base + pair + values.offsets[key];
    UNROLLED for (size_t vector = 0; vector < kVectors; ++vector) {
      if (vector % kPanelVectors == 0) prefetch(value + vector * kLanes, distance);
      const Pairs pairs = load(value + vector * kLanes);
      const Floats first = firsts(pairs), second = seconds(pairs);
      UNROLLED for (size_t query = 0; query < kQueries; ++query) {
        const Floats weight = splat(weights.data[query * weights.stride + key]);
        tile[2 * query][vector] = multiply_add(first, weight, tile[2 * query][vector]);
        tile[2 * query + 1][vector] = multiply_add(second, weight, tile[2 * query + 1][vector]);
      }
      // As in widening.h: loading the weights again is cheaper than spilling the sums.
      if (kQueries > 1) asm volatile("" ::: "memory");
    }
  } while (++key < values.count);
  UNROLLED for (size_t half = 0; half < 2 * kQueries; ++half) {
    UNROLLED for (size_t vector = 0; vector < kVectors; ++vector) {
      store(sums.data + half * sums.stride + pair + vector * kLanes, tile[half][vector]);
    }
  }
}

// Covers the values' width with the widest tiles that fit.
template <size_t kQueries, size_t kVectors = fitting(4, 2 * kQueries)>
void weigh(const Values& values, Rows weights, Rows sums, size_t pair = 0) {
  for (; pair + (kVectors - 1) * kLanes < values.pairs; pair += kVectors * kLanes) {
    weigh_tile<kQueries, kVectors>(values, pair, weights, sums);
  }
  if constexpr (kVectors > 1) weigh<kQueries, kVectors / 2>(values, weights, sums, pair);
}

// sums = weights[query][position] @ values. Each query takes its own keys before and after the shared ones.
void weigh_values(const AttentionTask& task, Rows weights, Rows sums) {
  const size_t queries = task.rows * task.group, window = task.settings.window;
  size_t shared_begin = 0, shared_end = task.slots;
  for (size_t row = 0; row < task.rows; ++row) {
    shared_begin = greater(shared_begin, first_position(task.row_masks[row], window));
    shared_end = lesser(shared_end, task.row_masks[row].prefix);
  }
  if (shared_begin >= shared_end) shared_begin = shared_end = 0;

  const auto add = [&](size_t query, auto count, size_t position, size_t slot, size_t keys) {
    weigh<decltype(count)::value>({task.values, task.value_offsets + slot, keys, task.head_dim / 2},
                                  {weights.data + query * weights.stride + position, weights.stride},
                                  {sums.data + 2 * query * sums.stride, sums.stride});
  };
  const auto add_own = [&](size_t query, size_t begin, size_t end) {
    if (begin < end) add(query, Count<1>{}, begin, begin, end - begin);
  };

  __builtin_memset(sums.data, 0, 2 * queries * sums.stride * sizeof(float));
  for (size_t query = 0; query < queries; ++query) {
    add_own(query, first_position(task.row_masks[query / task.group], window), shared_begin);
  }
  const Tiling tiling(queries);
  for (size_t begin = shared_begin; begin < shared_end; begin += tuning::kValueBlockKeys) {
    const size_t keys = lesser(tuning::kValueBlockKeys, shared_end - begin);
    tiling.each([&](size_t query, auto count) { add(query, count, begin, begin, keys); });
  }
  for (size_t query = 0; query < queries; ++query) {
    const RowMask& mask = task.row_masks[query / task.group];
    const size_t first = first_position(mask, window);
    add_own(query, greater(first, shared_end), mask.prefix);
    for (size_t position = greater(first, mask.prefix); position <= mask.position; ++position) {
      add(query, Count<1>{}, position, mask.branch[position - mask.prefix], 1);
    }
  }
}

void attend(const AttentionTask& task, float* scratch) {
  const size_t queries = task.rows * task.group, half = task.head_dim / 2;
  const ScratchLayout layout(queries, task.head_dim, task.slots);
  const Rows operands{scratch, 2 * layout.half_stride};
  const Rows scores{scratch + layout.scores, layout.score_stride};
  const Rows sums{scratch + layout.sums, layout.half_stride};
  float* const totals = scratch + layout.totals;
  const auto head = [&](Rows rows, size_t query) {
    return rows.data + query / task.group * rows.stride + query % task.group * task.head_dim;
  };

  size_t first_slot = task.slots;  // No key's slot is below its position.
  for (size_t query = 0; query < queries; ++query) {
    encode_bf16(head(task.queries, query), task.head_dim, operands.data + query * operands.stride);
    first_slot = lesser(first_slot, first_position(task.row_masks[query / task.group], task.settings.window));
  }
  score_keys(task, first_slot, operands, scratch + layout.dots, scores);

  for (size_t query = 0; query < queries; ++query) {
    const RowMask& mask = task.row_masks[query / task.group];
    const size_t first = first_position(mask, task.settings.window);
    float* const row = scores.data + query * scores.stride;
    for (size_t position = greater(first, mask.prefix); position <= mask.position; ++position) {
      row[position] = row[mask.branch[position - mask.prefix]];
    }
    const float* const sink = task.sinks ? task.sinks + query % task.group : nullptr;
    totals[query] = exponentiate(row + first, mask.position + 1 - first, task.settings, sink);
  }
  weigh_values(task, scores, sums);

  for (size_t query = 0; query < queries; ++query) {
    for (size_t part = 0; part < 2; ++part) {
      float* const output = head(task.outputs, query) + part * half;
      const float* const sum = sums.data + (2 * query + part) * sums.stride;
      for (size_t i = 0; i < half; i += kLanes) {
        store_up_to(output + i, half - i, load(sum + i) / totals[query]);
      }
    }
  }
}

}  // namespace
}  // namespace specphase
