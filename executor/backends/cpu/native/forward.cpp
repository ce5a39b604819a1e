#include "forward.h"

#include <algorithm>
#include <utility>

#include "cheap_head.h"
#include "experts.h"
#include "matrix.h"
#include "recurrent_layers.h"
#include "require.h"
#include "row_operations.h"
#include "tuning.h"

namespace specphase {
namespace {

// Gives the codes of the matrix that the operation first multiplies x by, if any.
std::optional<Codes> first_codes(const Operation& operation) {
  if (const auto* const linear = std::get_if<Linear>(&operation)) return linear->parts.front().format.codes;
  if (const auto* const head = std::get_if<CheapHead>(&operation)) return head->coarse.format.codes;
  const auto* const mixture = std::get_if<Mixture>(&operation);
  if (mixture && !mixture->router_input) return mixture->router.format.codes;
  return std::nullopt;
}

class Forward {
 public:
  Forward(Context& context, const Architecture& architecture, const Inputs& inputs, const Outputs& outputs)
      : context_(context),
        kernels_(context.kernels),
        architecture_(architecture),
        inputs_(inputs),
        outputs_(outputs),
        rows_(inputs.plan.rows()) {
    const Rows turns = lay_out_registers();
    attention_.emplace(context, architecture, inputs.plan, inputs.row_masks, turns);
    if (architecture.is_recurrent()) recurrent_.emplace(context, inputs.plan, inputs.row_masks);
  }

  Report run() {
    const std::vector<Operation>& operations = architecture_.operations;
    const size_t first = inputs_.states.are_features ? 0 : architecture_.block_start;
    for (size_t i = first; i + 1 < operations.size(); ++i) {
      if (i == architecture_.block_start && i != first) return {};
      width_ = architecture_.widths[i];
      next_codes_ = first_codes(operations[i + 1]);
      std::visit([this](const auto& operation) { apply(operation); }, operations[i]);
    }
    if (const auto* const head = std::get_if<CheapHead>(&operations.back())) {
      apply(*head);
    } else {
      multiply(std::get<Linear>(operations.back()).parts, x_, outputs_.logits);
    }
    if (const float cap = architecture_.logit_cap) {
      context_.pool.each(rows_, [&](size_t row, size_t) {
        kernels_.soft_cap(row_of(outputs_.logits, row), outputs_.logits.stride, cap);
      });
    }
    return {attention_->report(), recurrent_ ? recurrent_->finish() : std::vector<size_t>{}};
  }

 private:
  // Gives the room that is left for the ropes' turns.
  Rows lay_out_registers() {
    const size_t rows = std::max(rows_, inputs_.logit_rows.size());
    const size_t wide = operand_stride_for(architecture_.widest);
    const size_t turns = AttentionLayers::turn_floats(architecture_);
    size_t floats = 3 * wide + turns;
    for (const size_t width : architecture_.widest_buffers) floats += 2 * stride_for(width);
    float* next = context_.activations.reserve(rows * floats);
    const auto take = [&](size_t stride) { return Rows{std::exchange(next, next + rows * stride), stride}; };
    registers_ = {take(wide), {}, outputs_.features, inputs_.tokens.data()};
    spare_ = take(wide);
    operands_ = take(wide);
    for (const size_t width : architecture_.widest_buffers) {
      registers_.buffers.push_back(take(stride_for(width)));
      spare_buffers_.push_back(take(stride_for(width)));
    }
    return take(turns);
  }

  // Calls body(row) for each row. With `codes`, it then encodes that row of `source` while it is in the
  // cache.
  template <class Body>
  void each_row(Rows source, size_t width, std::optional<Codes> codes, const Body& body) {
    operands_.stride = operand_stride_for(width);
    const size_t task_rows = divide_up(tuning::kTaskValues, width);
    context_.pool.each(divide_up(rows_, task_rows), [&](size_t task, size_t) {
      for (size_t row = task * task_rows; row < std::min(rows_, (task + 1) * task_rows); ++row) {
        body(row);
        if (codes) kernels_.encode(row_of(source, row), width, *codes, row_of(operands_, row));
      }
    });
    encoded_for_ = codes;
  }

  // Lets `body` rewrite each row of x, and encodes it for the product that comes next, if one does.
  template <class Body>
  void rewrite_rows(const Body& body) {
    each_row(x_, width_, next_codes_, body);
  }

  // Returns the rows that x was, and makes x the spare register.
  Rows replace_x() {
    std::swap(x_, spare_);
    return spare_;
  }

  void encode(Rows source, const Matrix& matrix) {
    if (encoded_for_ != matrix.format.codes)
      each_row(source, matrix.inputs, matrix.format.codes, [](size_t) {});
  }

  // The parts that have the same codes share an encoding and a stage.
  void multiply(const std::vector<Matrix>& parts, Rows source, Rows outputs) {
    for (auto first = parts.begin(); first != parts.end(); ++first) {
      const auto is_alike = [&](const Matrix& part) { return part.format.codes == first->format.codes; };
      if (std::any_of(parts.begin(), first, is_alike)) continue;
      std::vector<Product> products;
      size_t column = 0;
      for (const Matrix& part : parts) {
        if (is_alike(part)) products.push_back({&part, 0, rows_, column});
        column += part.outputs;
      }
      encode(source, *first);
      multiply_rows(context_, products, operands_, outputs);
    }
    encoded_for_.reset();
  }

  void apply(const RowOperations& operations) {
    rewrite_rows([&](size_t row) { apply_to_row(kernels_, operations, registers_, row); });
  }

  void apply(const Linear& linear) {
    multiply(linear.parts, x_, spare_);
    replace_x();
  }

  void apply(const CheapHead& head) {
    encode(x_, head.coarse);
    apply_cheap_head(context_, head, x_, operands_, rows_, outputs_.logits);
  }

  void apply(const Attend& attend) {
    attention_->apply(attend, x_, spare_);
    replace_x();
  }

  void apply(const StartBlock&) {}

  void apply(const ConvolveBlock& convolve) {
    std::vector<size_t> reach;  // Each row has this many taps that fall within its request.
    for (const Plan::Request& request : inputs_.plan.requests) {
      for (size_t rows = 1; rows <= request.rows; ++rows) reach.push_back(std::min(rows, convolve.taps));
    }
    const Rows source = replace_x();
    const size_t width = width_, group_size = width / convolve.groups;
    rewrite_rows([&](size_t row) {
      float* const x = row_of(x_, row);
      const float* by_group = row_of(registers_.buffers[convolve.buffer], row) + convolve.column;
      std::fill_n(x, width, 0.f);
      for (size_t tap = 0; tap < reach[row]; ++tap) {
        const float *const earlier = row_of(source, row - tap), *const weights =
                                                                    &convolve.weights[tap * width];
        for (size_t begin = 0; begin < width; begin += group_size) {
          const float offset = *by_group++;
          for (size_t i = begin; i < begin + group_size; ++i) x[i] += (weights[i] + offset) * earlier[i];
        }
      }
    });
  }

  void apply(const Convolve& convolve) {
    recurrent_->apply(convolve, x_, width_, spare_);
    replace_x();
  }

  void apply(const DeltaRule& rule) {
    recurrent_->apply(rule, x_, spare_);
    replace_x();
  }

  void apply(const Mixture& mixture) {
    const size_t top_k = mixture.top_k, number = mixtures_++;
    multiply({mixture.router}, mixture.router_input ? registers_.buffers[*mixture.router_input] : x_, spare_);
    const Routing routing = route(context_, mixture, spare_, rows_);
    const Rows outputs{context_.expert_outputs.reserve(rows_ * top_k * width_), width_};
    if (mixture.is_sharded()) {
      inputs_.exchange.dispatch({number, rows_, top_k, x_, routing.experts.data(), outputs});
    } else {
      apply_experts(context_, mixture, x_, routing.experts, top_k, outputs);
    }
    rewrite_rows([&, width = width_](size_t row) {
      float* const x = row_of(x_, row);
      std::fill_n(x, width, 0.f);
      for (size_t pick = row * top_k; pick < (row + 1) * top_k; ++pick) {
        const float weight = routing.weights[pick], *const output = row_of(outputs, pick);
        for (size_t i = 0; i < width; ++i) x[i] += weight * output[i];
      }
    });
  }

  void apply(const Gather& gather) {
    const size_t share = width_ / gather.ranks;
    const auto shares = rows_ ? inputs_.exchange.gather(x_, rows_, share) : std::vector<float>{};
    require(shares.size() == rows_ * width_, "a gather must give [ranks, rows, width]");
    rewrite_rows([&](size_t row) {
      for (size_t rank = 0; rank < gather.ranks; ++rank) {
        std::copy_n(&shares[(rank * rows_ + row) * share], share, row_of(x_, row) + rank * share);
      }
    });
  }

  void apply(const KeepLogitRows& keep) {
    const Rows all = replace_x();
    std::swap(registers_.buffers, spare_buffers_);
    rows_ = inputs_.logit_rows.size();
    rewrite_rows([&](size_t row) {
      const size_t source = inputs_.logit_rows[row];
      std::copy_n(row_of(all, source), width_, row_of(x_, row));
      for (size_t i = 0; i < keep.buffer_widths.size(); ++i) {
        std::copy_n(row_of(spare_buffers_[i], source), keep.buffer_widths[i],
                    row_of(registers_.buffers[i], row));
      }
    });
  }

  void apply(const TakeStates& take) {
    const States& states = inputs_.states;
    const bool projects = states.are_features && take.projection;
    const std::optional<Codes> codes = projects ? take.projection->format.codes : next_codes_;
    each_row(x_, states.width, codes, [&](size_t row) {
      float* x = row_of(x_, row);
      std::fill_n(row_of(registers_.buffers[kResidual], row), width_, 0.f);
      std::copy_n(states.values + row * states.width, states.width, x);
      if (!projects) return;
      for (const std::vector<float>& norm : take.norms) {
        kernels_.norm(std::exchange(x, x + norm.size()), norm.data(), norm.size(), take.eps);
      }
    });
    if (projects) apply(Linear{{*take.projection}});
  }

  Context& context_;
  const Kernels& kernels_;
  const Architecture& architecture_;
  const Inputs& inputs_;
  const Outputs& outputs_;
  size_t rows_;
  size_t width_ = 0;     // x has this width once the present operation is done.
  size_t mixtures_ = 0;  // This many have run.
  Registers registers_;
  Rows& x_ = registers_.x;
  Rows spare_;
  std::vector<Rows> spare_buffers_;
  std::optional<Codes> next_codes_;   // The next operation multiplies x by such a matrix, if by any.
  std::optional<Codes> encoded_for_;  // `operands_` holds that product's inputs, as such codes need them.
  Rows operands_;
  std::optional<AttentionLayers> attention_;
  std::optional<RecurrentLayers> recurrent_;
};

}  // namespace

Report forward(Context& context, const Architecture& architecture, const Inputs& inputs,
               const Outputs& outputs) {
  return Forward(context, architecture, inputs, outputs).run();
}

}  // namespace specphase
