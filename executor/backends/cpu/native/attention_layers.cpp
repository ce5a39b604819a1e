#include "attention_layers.h"

#include <algorithm>
#include <cmath>

#include "tuning.h"

namespace specphase {
namespace {

// Dimension i turns with dimension i + half. `turn` is [cosines, sines][half].
void rotate(float* head, const float* turn, size_t half) {
  for (size_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[i + half];
    head[i] = first * turn[i] - second * turn[i + half];
    head[i + half] = second * turn[i] + first * turn[i + half];
  }
}

// A span holds rows of one request that attend together.
struct Span {
  size_t request, first_row, rows;
  size_t origin, slots;  // The slots are counted from the origin, up to the last that a row sees.
};

std::vector<Span> cut_spans(const Plan& plan, size_t most_rows, const AttentionSettings& settings) {
  std::vector<Span> spans;
  for (size_t number = 0; number < plan.requests.size(); ++number) {
    const Plan::Request& request = plan.requests[number];
    const size_t origin = request.origin(settings.window);
    for (size_t begin = 0; begin < request.rows; begin += most_rows) {
      const size_t rows = std::min(most_rows, request.rows - begin);
      const size_t end = settings.causal ? request.first_slot + begin + rows : request.kv_len();
      spans.push_back({number, request.first_row + begin, rows, origin, end - origin});
    }
  }
  return spans;
}

}  // namespace

size_t AttentionLayers::turn_floats(const Architecture& architecture) {
  size_t floats = 0;
  for (const Rope& rope : architecture.ropes) floats += 2 * rope.frequencies.size();
  return floats;
}

AttentionLayers::AttentionLayers(Context& context, const Architecture& architecture, const Plan& plan,
                                 const RowMasks& row_masks, Rows turns)
    : context_(context), architecture_(architecture), plan_(plan) {
  for (const PoolShape& pool : architecture.pools) row_masks_.emplace_back(plan, row_masks, pool.window);
  for (const Rope& rope : architecture.ropes) {
    const size_t half = rope.frequencies.size();
    context.pool.each(plan.rows(), [&](size_t row, size_t) {
      const size_t position = plan.positions ? (*plan.positions)[row] : row_masks[row].position;
      float* const turn = row_of(turns, row);
      for (size_t i = 0; i < half; ++i) {
        const float angle = static_cast<float>(position) * rope.frequencies[i];
        turn[i] = std::cos(angle) * rope.factor;
        turn[i + half] = std::sin(angle) * rope.factor;
      }
    });
    turns_.push_back(turns);
    turns.data += 2 * half;
  }
}

void AttentionLayers::apply(const Attend& attend, Rows x, Rows outputs) {
  rotate_and_append(attend, x);
  if (attend.heads == 0) return;
  std::optional<RowMasks> whole_blocks;
  if (!attend.settings.causal) whole_blocks.emplace(plan_, attend.settings.window);
  const RowMasks& row_masks = whole_blocks ? *whole_blocks : row_masks_[attend.pool];
  const size_t kv_heads = attend.kv_heads, head_dim = attend.head_dim, sharing = attend.heads / kv_heads;
  const std::vector<Span> spans =
      cut_spans(plan_, std::max<size_t>(1, tuning::kAttentionQueries / sharing), attend.settings);
  // With few KV heads and rows, the query heads that share one are divided too, so that no thread is idle.
  size_t parts = 1;
  while (parts < sharing && (sharing % parts || kv_heads * spans.size() * parts < context_.pool.threads()))
    ++parts;
  const size_t group = sharing / parts;
  size_t floats = 0;
  for (const Span& span : spans) {
    floats =
        std::max(floats, context_.kernels.attention_scratch_floats(span.rows * group, head_dim, span.slots));
  }
  const Rows scratch = context_.thread_scratch(floats);
  const KvPool& kv_pool = plan_.storage->kv_pools[attend.pool];

  std::vector<AttentionTask> tasks_run(spans.size());
  // A thread's neighbouring tasks share a head, whose keys and values are then in its cache.
  context_.pool.each(kv_heads * parts * spans.size(), [&](size_t task, size_t thread) {
    const size_t part = task / spans.size(), head = attend.first_head + part / parts;
    const Span& span = spans[task % spans.size()];
    const Plan::Addresses& addresses = plan_.pools[attend.pool].requests[span.request];
    AttentionTask work;
    work.queries = {row_of(x, span.first_row) + part * group * head_dim, x.stride};
    work.outputs = {row_of(outputs, span.first_row) + part * group * head_dim, outputs.stride};
    work.row_masks = &row_masks[span.first_row];
    work.rows = span.rows;
    work.group = group;
    work.head_dim = head_dim;
    work.slots = span.slots;
    work.keys = kv_pool.keys(head);
    work.values = kv_pool.values(head);
    work.runs = addresses.runs.data();
    work.run_count = addresses.runs.size();
    work.value_offsets = addresses.value_offsets.data();
    work.sinks = attend.sinks.empty() ? nullptr : &attend.sinks[part * group];
    work.settings = attend.settings;
    context_.kernels.attend(work, row_of(scratch, thread));
    // Every head does the same, so the first one's tasks speak for all.
    if (part == 0) tasks_run[task] = work;
  });

  report_.rows.assign(plan_.requests.size(), 0);
  report_.kv_lens.assign(plan_.requests.size(), 0);
  for (size_t i = 0; i < spans.size(); ++i) {
    report_.rows[spans[i].request] += tasks_run[i].rows;
    report_.kv_lens[spans[i].request] = spans[i].origin + tasks_run[i].slots;
  }
  report_.layers.push_back(tasks_run.empty() ? AttentionSettings{} : tasks_run.front().settings);
}

void AttentionLayers::rotate_and_append(const Attend& attend, Rows x) const {
  const size_t kv_heads = attend.kv_heads, head_dim = attend.head_dim, sharing = attend.heads / kv_heads;
  const size_t rows = plan_.rows(), blocks = divide_up(rows, kPanel);
  KvPool& kv_pool = plan_.storage->kv_pools[attend.pool];
  // Neighbouring rows write to the same lines of a key panel, so they stay on one thread.
  context_.pool.each(kv_heads * blocks, [&](size_t task, size_t) {
    const size_t head = task / blocks, begin = task % blocks * kPanel;
    for (size_t row = begin; row < std::min(rows, begin + kPanel); ++row) {
      const auto head_at = [&](size_t number) { return row_of(x, row) + number * head_dim; };
      if (attend.rope) {
        const float* const turn = row_of(turns_[*attend.rope], row);
        const size_t half = architecture_.ropes[*attend.rope].frequencies.size();
        for (size_t query = 0; query < sharing; ++query) rotate(head_at(head * sharing + query), turn, half);
        if (attend.writes) rotate(head_at(attend.heads + head), turn, half);
      }
      if (attend.writes) {
        kv_pool.write(attend.first_head + head, plan_.pools[attend.pool].pool_slots[row],
                      head_at(attend.heads + head), head_at(attend.heads + kv_heads + head));
      }
    }
  });
}

}  // namespace specphase
