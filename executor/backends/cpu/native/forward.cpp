#include "forward.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cheap_head.h"
#include "experts.h"
#include "matrix.h"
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

// Gives the matrix that the operation multiplies x by, if any.
const Matrix* first_matrix(const Operation& operation) {
  if (const auto* const linear = std::get_if<Linear>(&operation)) return &linear->parts.front();
  if (const auto* const mixture = std::get_if<Mixture>(&operation)) return &mixture->router;
  if (const auto* const head = std::get_if<CheapHead>(&operation)) return &head->coarse;
  return nullptr;
}

class Forward {
 public:
  Forward(Context& context, const Architecture& architecture, const Inputs& inputs, const Outputs& outputs)
      : context_(context),
        kernels_(context.kernels),
        architecture_(architecture),
        inputs_(inputs),
        outputs_(outputs),
        group_(architecture.heads / architecture.kv_heads),
        rows_(inputs.plan.rows()) {
    lay_out_registers();
    find_turns();
    cut_spans();
  }

  Report run() {
    const std::vector<Operation>& operations = architecture_.operations;
    for (size_t i = 0; i + 1 < operations.size(); ++i) {
      next_ = first_matrix(operations[i + 1]);
      std::visit([this](const auto& operation) { apply(operation); }, operations[i]);
      if (next_ && !encoded_) rewrite_rows(width_, [](size_t, float*) {});
    }
    if (const auto* const head = std::get_if<CheapHead>(&operations.back())) {
      apply(*head);
    } else {
      multiply(std::get<Linear>(operations.back()), outputs_.logits);
    }
    if (const float cap = architecture_.logit_cap) {
      context_.pool.each(rows_, [&](size_t row, size_t) {
        kernels_.soft_cap(row_of(outputs_.logits, row), outputs_.logits.stride, cap);
      });
    }
    return report();
  }

 private:
  // A span holds rows of one request that attend together.
  struct Span {
    const Plan::Request* request;
    size_t begin, rows;
  };

  // The tasks of one span gave the attention kernel these sizes.
  struct SpanRun {
    size_t rows, slots;
  };

  Report report() {
    const std::vector<Plan::Request>& requests = inputs_.plan.requests;
    Report report{std::vector<size_t>(requests.size()), std::vector<size_t>(requests.size()),
                  std::move(layers_run_)};
    for (size_t span = 0; span < spans_run_.size(); ++span) {
      const size_t request = spans_[span].request - requests.data();
      report.rows[request] += spans_run_[span].rows;
      report.kv_lens[request] = std::max(report.kv_lens[request], spans_run_[span].slots);
    }
    return report;
  }

  void lay_out_registers() {
    const size_t rows = std::max(rows_, inputs_.logit_rows.size());
    const size_t wide = operand_stride_for(architecture_.widest), hidden = stride_for(architecture_.hidden);
    const size_t head = architecture_.head_dim();
    float* next = context_.activations.reserve(rows * (3 * wide + 2 * hidden + head));
    const auto take = [&](size_t stride) { return Rows{std::exchange(next, next + rows * stride), stride}; };
    x_ = take(wide);
    spare_ = take(wide);
    operands_ = take(wide);
    residual_ = take(hidden);
    spare_residual_ = take(hidden);
    turns_ = take(head);
  }

  void find_turns() {
    const std::vector<float>& frequencies = architecture_.rope_frequencies;
    context_.pool.each(rows_, [&](size_t row, size_t) {
      float* turn = row_of(turns_, row);
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const float angle = static_cast<float>(inputs_.row_masks[row].position) * frequencies[i];
        turn[i] = std::cos(angle);
        turn[i + frequencies.size()] = std::sin(angle);
      }
    });
  }

  void cut_spans() {
    const size_t most_rows = std::max<size_t>(1, tuning::kAttentionQueries / group_);
    for (const Plan::Request& request : inputs_.plan.requests) {
      for (size_t begin = 0; begin < request.rows; begin += most_rows) {
        const size_t rows = std::min(most_rows, request.rows - begin);
        spans_.push_back({&request, begin, rows});
        const size_t floats = kernels_.attention_scratch_floats(rows * group_, architecture_.head_dim(),
                                                                request.first_slot + begin + rows);
        attention_scratch_ = std::max(attention_scratch_, floats);
      }
    }
  }

  // Lets `body` rewrite each row of x. If a product comes next, encodes the row while it is in cache.
  template <class Body>
  void rewrite_rows(size_t width, const Body& body) {
    width_ = width;
    operands_.stride = operand_stride_for(width);
    const size_t task_rows = divide_up(tuning::kTaskValues, width);
    context_.pool.each(divide_up(rows_, task_rows), [&](size_t task, size_t) {
      for (size_t row = task * task_rows; row < std::min(rows_, (task + 1) * task_rows); ++row) {
        body(row, row_of(x_, row));
        if (next_) kernels_.encode(row_of(x_, row), width, next_->format.codes, row_of(operands_, row));
      }
    });
    encoded_ = next_ != nullptr;
  }

  // Returns the rows that x was, and makes x the spare register at a new width.
  Rows replace_x(size_t width) {
    std::swap(x_, spare_);
    x_.stride = stride_for(width);
    width_ = width;
    encoded_ = false;
    return spare_;
  }

  // x is encoded for the first part. Neighbouring parts with the same codes share that work and a stage.
  void multiply(const Linear& linear, Rows outputs) {
    std::vector<Product> products;
    size_t column = 0;
    for (const Matrix& part : linear.parts) {
      if (!products.empty() && products.back().matrix->format.codes != part.format.codes) {
        multiply_rows(context_, std::exchange(products, {}), operands_, outputs);
        const Matrix* const following = std::exchange(next_, &part);
        rewrite_rows(width_, [](size_t, float*) {});
        next_ = following;
      }
      products.push_back({&part, 0, rows_, std::exchange(column, column + part.outputs)});
    }
    multiply_rows(context_, products, operands_, outputs);
  }

  void apply(const Embed& embed) {
    rewrite_rows(architecture_.hidden, [&](size_t row, float* x) {
      kernels_.decode(embed.table, inputs_.tokens[row], x);
      std::fill_n(row_of(residual_, row), architecture_.hidden, 0.f);
    });
  }

  void apply(const AddNorm& norm) {
    rewrite_rows(width_, [&](size_t row, float* x) {
      kernels_.add_norm(x, row_of(residual_, row), norm.weight.data(), width_, norm.eps);
    });
  }

  void apply(const Norm& norm) {
    rewrite_rows(width_,
                 [&](size_t row, float* x) { normalize(x, norm.weight, norm.eps, scratch_for(row)); });
  }

  void apply(const Bias& bias) {
    rewrite_rows(width_, [&](size_t, float* x) {
      std::transform(x, x + width_, bias.values.begin(), x, std::plus());
    });
  }

  void apply(const Scale& scale) {
    rewrite_rows(width_, [&](size_t, float* x) {
      std::for_each(x, x + width_, [factor = scale.factor](float& value) { value *= factor; });
    });
  }

  void apply(const HeadNorm& norm) {
    const size_t heads = architecture_.heads, head_dim = architecture_.head_dim();
    rewrite_rows(width_, [&](size_t row, float* x) {
      for (size_t head = 0; head < heads + architecture_.kv_heads; ++head) {
        normalize(x + head * head_dim, head < heads ? norm.queries : norm.keys, norm.eps, scratch_for(row));
      }
    });
  }

  void apply(const Linear& linear) {
    multiply(linear, {spare_.data, stride_for(linear.outputs)});
    replace_x(linear.outputs);
  }

  void apply(const CheapHead& head) {
    apply_cheap_head(context_, head, x_, operands_, rows_, outputs_.logits);
  }

  void apply(const Gate& gate) {
    const size_t half = width_ / 2;
    const auto kernel = gate.is_gelu ? kernels_.gelu_gate : kernels_.silu_gate;
    rewrite_rows(half, [&](size_t, float* x) { kernel(x, half); });
  }

  void apply(const Mixture& mixture) {
    const size_t top_k = mixture.top_k, number = mixtures_++;
    const Rows scores{spare_.data, stride_for(mixture.router.outputs)};
    multiply_rows(context_, {{&mixture.router, 0, rows_, 0}}, operands_, scores);
    const Routing routing = route(context_, mixture, scores, rows_);
    const Rows outputs{context_.expert_outputs.reserve(rows_ * top_k * width_), width_};
    if (mixture.is_sharded()) {
      inputs_.exchange({number, rows_, top_k, x_, routing.experts.data(), outputs});
    } else {
      apply_experts(context_, mixture, x_, routing.experts, top_k, outputs);
    }
    rewrite_rows(width_, [&, width = width_](size_t row, float* x) {
      std::fill_n(x, width, 0.f);
      for (size_t pick = row * top_k; pick < (row + 1) * top_k; ++pick) {
        const float weight = routing.weights[pick], *const output = row_of(outputs, pick);
        for (size_t i = 0; i < width; ++i) x[i] += weight * output[i];
      }
    });
  }

  void apply(const KeepLogitRows&) {
    const Rows all = replace_x(width_);
    std::swap(residual_, spare_residual_);
    rows_ = inputs_.logit_rows.size();
    rewrite_rows(width_, [&](size_t row, float* x) {
      const size_t source = inputs_.logit_rows[row];
      std::copy_n(row_of(all, source), width_, x);
      std::copy_n(row_of(spare_residual_, source), architecture_.hidden, row_of(residual_, row));
    });
  }

  void apply(const Tap& tap) {
    rewrite_rows(width_, [&](size_t row, float* x) {
      const float* const source = tap.from_x ? x : row_of(residual_, row);
      std::copy_n(source, width_, row_of(outputs_.features, row) + tap.column);
    });
  }

  void apply(const Overwrite& overwrite) {
    rewrite_rows(width_, [&](size_t row, float* x) {
      float* const residual = row_of(residual_, row);
      std::copy_n(overwrite.onto_x ? residual : x, width_, overwrite.onto_x ? x : residual);
    });
  }

  void apply(const TakeStates& take) {
    const States& states = inputs_.states;
    const Matrix* const following = next_;
    if (states.are_features) next_ = &take.projection;
    rewrite_rows(states.width, [&](size_t row, float* x) {
      std::fill_n(row_of(residual_, row), architecture_.hidden, 0.f);
      std::copy_n(states.values + row * states.width, states.width, x);
      if (!states.are_features) return;
      for (const std::vector<float>& norm : take.norms) {
        normalize(std::exchange(x, x + norm.size()), norm, take.eps, row_of(spare_, row));
      }
    });
    if (states.are_features) apply(Linear{{take.projection}, take.projection.outputs});
    next_ = following;
  }

  void apply(const JoinEmbedding& join) {
    const size_t hidden = architecture_.hidden;
    const Rows before = replace_x(2 * hidden);
    rewrite_rows(width_, [&](size_t row, float* x) {
      kernels_.decode(join.table, inputs_.tokens[row], x);
      normalize(x, join.norm, join.eps, row_of(spare_residual_, row));
      std::copy_n(row_of(before, row), hidden, x + hidden);
    });
  }

  // The scratch is as wide as x.
  float* scratch_for(size_t row) const { return spare_.data + row * x_.stride; }

  // Applies a norm with no residual stream.
  void normalize(float* x, const std::vector<float>& weight, float eps, float* scratch) const {
    std::fill_n(scratch, weight.size(), 0.f);
    kernels_.add_norm(x, scratch, weight.data(), weight.size(), eps);
  }

  void apply(const Attend& attend) {
    const size_t kv_heads = architecture_.kv_heads, head_dim = architecture_.head_dim();
    const size_t first_head = attend.layer * kv_heads;
    rotate_and_append(first_head, attend.rotates);
    const Rows queries = replace_x(architecture_.heads * head_dim);
    const Rows scratch = context_.thread_scratch(attention_scratch_);
    const KvPool& kv_pool = *inputs_.plan.kv_pool;
    spans_run_.resize(spans_.size());
    AttentionSettings& settings_run = layers_run_.emplace_back();
    // With few KV heads and rows, a group's query heads are divided too, so that no thread is idle.
    size_t parts = 1;
    while (parts < group_ && (group_ % parts || kv_heads * spans_.size() * parts < context_.pool.threads()))
      ++parts;
    const size_t group = group_ / parts;
    // A thread's neighbouring tasks share a head, whose keys and values are then in its cache.
    context_.pool.each(kv_heads * parts * spans_.size(), [&](size_t task, size_t thread) {
      const size_t part = task / spans_.size(), head = part / parts, column = part * group * head_dim;
      const auto [request, begin, rows] = spans_[task % spans_.size()];
      const size_t row = request->first_row + begin;
      AttentionTask work;
      work.queries = {row_of(queries, row) + column, queries.stride};
      work.outputs = {row_of(x_, row) + column, x_.stride};
      work.row_masks = &inputs_.row_masks[row];
      work.rows = rows;
      work.group = group;
      work.head_dim = head_dim;
      work.slots = request->first_slot + begin + rows;
      work.keys = kv_pool.keys(first_head + head);
      work.values = kv_pool.values(first_head + head);
      work.runs = request->runs.data();
      work.run_count = request->runs.size();
      work.value_offsets = request->value_offsets.data();
      work.settings = attend.settings;
      kernels_.attend(work, row_of(scratch, thread));
      // Every head does the same, so the first one's tasks speak for all.
      if (part == 0) spans_run_[task] = {work.rows, work.slots};
      if (task == 0) settings_run = work.settings;
    });
  }

  void rotate_and_append(size_t first_head, bool rotates) {
    const size_t heads = architecture_.heads, kv_heads = architecture_.kv_heads;
    const size_t head_dim = architecture_.head_dim(), blocks = divide_up(rows_, kPanel);
    // Neighbouring rows write to the same lines of a key panel, so they stay on one thread.
    context_.pool.each(kv_heads * blocks, [&](size_t task, size_t) {
      const size_t head = task / blocks, begin = task % blocks * kPanel;
      for (size_t row = begin; row < std::min(rows_, begin + kPanel); ++row) {
        float* const x = row_of(x_, row);
        float* const key = x + (heads + head) * head_dim;
        const float* const turn = row_of(turns_, row);
        if (rotates) {
          for (size_t query = head * group_; query < (head + 1) * group_; ++query) {
            rotate(x + query * head_dim, turn, head_dim / 2);
          }
          rotate(key, turn, head_dim / 2);
        }
        inputs_.plan.kv_pool->write(first_head + head, inputs_.plan.pool_slots[row], key,
                                    key + kv_heads * head_dim);
      }
    });
  }

  Context& context_;
  const Kernels& kernels_;
  const Architecture& architecture_;
  const Inputs& inputs_;
  const Outputs& outputs_;
  const size_t group_;  // This many query heads share a KV head.
  size_t rows_, width_ = 0;
  size_t mixtures_ = 0;  // This many have run.
  Rows x_, spare_, residual_, spare_residual_;
  const Matrix* next_ = nullptr;  // The next operation multiplies x by this, if by anything.
  Rows operands_;                 // While `encoded_`, this is x as that product reads it.
  bool encoded_ = false;
  Rows turns_;  // [rows][cosines, sines][head_dim / 2]
  std::vector<Span> spans_;
  std::vector<SpanRun> spans_run_;
  std::vector<AttentionSettings> layers_run_;
  size_t attention_scratch_ = 0;  // Each thread needs this many floats.
};

}  // namespace

Report forward(Context& context, const Architecture& architecture, const Inputs& inputs,
               const Outputs& outputs) {
  return Forward(context, architecture, inputs, outputs).run();
}

}  // namespace specphase
