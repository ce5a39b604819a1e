#include "program.h"

#include <algorithm>

#include "cheap_head.h"
#include "experts.h"
#include "require.h"
#include "tuning.h"

namespace specphase {

Program::Program(std::shared_ptr<Context> context, size_t layers, size_t heads, size_t kv_heads,
                 std::vector<float> rope_frequencies, float logit_cap)
    : context_(std::move(context)),
      architecture_{layers, heads, kv_heads, std::move(rope_frequencies), logit_cap} {
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0, "heads must be a multiple of KV heads");
  require(architecture_.head_dim() > 0, "a head needs rope frequencies");
}

size_t Program::new_matrix(size_t outputs, size_t inputs, Format format, float factor) {
  matrices_.push_back(allocate_matrix(weights_, outputs, inputs, format, factor));
  return matrices_.size() - 1;
}

const Matrix& Program::matrix_at(size_t matrix) const {
  return matrices_[checked_index(matrix, matrices_.size(), "matrix")];
}

size_t Program::weight_bytes() const {
  size_t bytes = 0;
  for (const Matrix& matrix : matrices_) bytes += bytes_of(matrix);
  return bytes;
}

void Program::append(Operation operation, size_t width) {
  const bool starts =
      std::holds_alternative<Embed>(operation) || std::holds_alternative<TakeStates>(operation);
  require(architecture_.operations.empty() == starts,
          "TakeStates or Embed must be the first operation, and only that");
  require(starts || !ends_with<CheapHead>(), "a cheap head must be the last operation");
  architecture_.operations.push_back(std::move(operation));
  architecture_.widest = std::max(architecture_.widest, width_);
  width_ = width;
}

void Program::embed(size_t matrix) {
  const Matrix& table = matrix_at(matrix);
  append(Embed{table}, table.inputs);
  architecture_.vocab_size = table.outputs;
  architecture_.hidden = table.inputs;
}

void Program::add_norm(std::vector<float> weight, float eps) {
  require(width_ == architecture_.hidden && weight.size() == width_, "AddNorm needs the hidden width");
  append(AddNorm{std::move(weight), eps}, width_);
}

void Program::norm(std::vector<float> weight, float eps) {
  require(weight.size() == width_, "Norm needs a weight for each value");
  append(Norm{std::move(weight), eps}, width_);
}

void Program::bias(std::vector<float> values) {
  require(values.size() == width_, "Bias needs one for each value");
  append(Bias{std::move(values)}, width_);
}

void Program::scale(float factor) { append(Scale{factor}, width_); }

void Program::head_norm(std::vector<float> queries, std::vector<float> keys, float eps) {
  const size_t head_dim = architecture_.head_dim();
  require(width_ == (architecture_.heads + 2 * architecture_.kv_heads) * head_dim &&
              queries.size() == head_dim && keys.size() == head_dim,
          "HeadNorm needs queries, keys and values, and weights of a head's size");
  append(HeadNorm{std::move(queries), std::move(keys), eps}, width_);
}

void Program::linear(const std::vector<size_t>& parts) {
  require(!parts.empty(), "a Linear needs a matrix");
  Linear linear{{}, 0};
  for (const size_t part : parts) {
    require(matrix_at(part).inputs == width_, "a Linear's inputs differ from the width before it");
    linear.outputs += linear.parts.emplace_back(matrix_at(part)).outputs;
  }
  append(linear, linear.outputs);
}

void Program::cheap_head(size_t matrix) {
  const Matrix exact = matrix_at(matrix);
  require(exact.inputs == width_ && keeps_logit_rows_ && exact.outputs >= tuning::kStreams * kPanel,
          "a cheap head follows KeepLogitRows, and needs a group of outputs");
  CheapHead head = make_cheap_head(*context_, weights_, exact);
  matrices_.push_back(head.coarse);
  append(std::move(head), exact.outputs);
}

void Program::attend(size_t layer, float scale, std::optional<size_t> window, std::optional<float> soft_cap,
                     bool rotates) {
  const size_t heads = architecture_.heads, head_dim = architecture_.head_dim();
  checked_index(layer, architecture_.layers, "layer");
  require(width_ == (heads + 2 * architecture_.kv_heads) * head_dim, "Attend needs queries, keys and values");
  require(!keeps_logit_rows_, "Attend needs every row, so it cannot follow KeepLogitRows");
  require(window.value_or(1) > 0 && soft_cap.value_or(1) > 0, "a window or soft cap must be positive");
  append(Attend{layer, {scale, window.value_or(0), soft_cap.value_or(0)}, rotates}, heads * head_dim);
}

void Program::gate(bool is_gelu) {
  require(width_ % 2 == 0, "a gate needs an even width");
  append(Gate{is_gelu}, width_ / 2);
}

void Program::mixture(size_t router, const std::vector<std::array<size_t, 3>>& experts, size_t first,
                      size_t top_k, bool normalized) {
  Mixture mixture{matrix_at(router), {}, first, top_k, normalized};
  const size_t all = mixture.router.outputs;
  require(mixture.router.inputs == width_, "a router's inputs differ from the width before it");
  require(top_k > 0 && top_k <= all && !experts.empty() && first < all && experts.size() <= all - first,
          "the experts held and chosen must be among the router's");
  for (const auto& [gate, up, down] : experts) {
    const Expert& expert =
        mixture.experts.emplace_back(Expert{matrix_at(gate), matrix_at(up), matrix_at(down)});
    const size_t inner = mixture.experts.front().down.inputs;
    require(expert.gate.inputs == width_ && expert.up.inputs == width_ && expert.down.outputs == width_ &&
                expert.gate.outputs == inner && expert.up.outputs == inner && expert.down.inputs == inner,
            "experts must all be alike, and keep the width");
  }
  append(std::move(mixture), width_);
  mixtures_.push_back(architecture_.operations.size() - 1);
  architecture_.widest = std::max(architecture_.widest, all);
}

void Program::keep_logit_rows() {
  require(!keeps_logit_rows_, "KeepLogitRows may come only once");
  append(KeepLogitRows{}, width_);
  keeps_logit_rows_ = true;
}

void Program::tap(bool from_x) {
  require(width_ == architecture_.hidden && !keeps_logit_rows_, "Tap needs the hidden width and every row");
  append(Tap{from_x, architecture_.feature_size}, width_);
  architecture_.feature_size += width_;
}

void Program::overwrite(bool onto_x) {
  require(width_ == architecture_.hidden, "Overwrite needs the hidden width");
  append(Overwrite{onto_x}, width_);
}

void Program::take_states(size_t projection, std::vector<std::vector<float>> norms, float eps) {
  const Matrix& matrix = matrix_at(projection);
  for (const std::vector<float>& norm : norms) {
    require(norm.size() * norms.size() == matrix.inputs, "the norms must share the features equally");
  }
  append(TakeStates{matrix, std::move(norms), eps}, matrix.outputs);
  architecture_.hidden = matrix.outputs;
  architecture_.widest = matrix.inputs;
}

void Program::join_embedding(size_t table, std::vector<float> norm, float eps) {
  const Matrix& matrix = matrix_at(table);
  require(width_ == architecture_.hidden && matrix.inputs == width_ && norm.size() == width_,
          "JoinEmbedding needs the hidden width");
  require(architecture_.vocab_size == 0 && !keeps_logit_rows_,
          "tokens are embedded once, before KeepLogitRows");
  append(JoinEmbedding{matrix, std::move(norm), eps}, 2 * width_);
  architecture_.vocab_size = matrix.outputs;
}

void Program::allocate(size_t pages, size_t page_size, size_t max_context) {
  const auto held = context_->pool.lock();
  const size_t heads = checked_product(architecture_.layers, architecture_.kv_heads);
  kv_pool_ = std::make_shared<KvPool>(heads, architecture_.head_dim(), pages, page_size);
  max_context_ = max_context;
}

void Program::move(const Integers& sources, const Integers& destinations) {
  const auto held = context_->pool.lock();
  require(kv_pool_ != nullptr, "the KV pool is not allocated");
  kv_pool_->move(sources, destinations, context_->pool);
}

Plan Program::plan(const Batch& batch) const {
  const auto held = context_->pool.lock();
  require(kv_pool_ != nullptr, "the KV pool is not allocated");
  return Plan(kv_pool_, batch);
}

void Program::check_states(const States& states, size_t rows) const {
  const auto* const take = std::get_if<TakeStates>(&architecture_.operations.front());
  if (!take) return require(states.width == 0, "only a head takes states");
  const Matrix& projection = take->projection;
  const size_t width = states.are_features ? projection.inputs : projection.outputs;
  require(states.rows == rows && states.width == width, "states must be [rows, state size]");
}

Report Program::run(const Plan& plan, const Integers& tokens, const std::optional<Mask>& mask,
                    const Integers& logit_rows, const States& states, const Outputs& outputs,
                    const Exchange& exchange) {
  const auto held = context_->pool.lock();
  require(keeps_logit_rows_ && (ends_with<Linear>() || ends_with<CheapHead>()),
          "the operations must include KeepLogitRows and end with a Linear");
  require(plan.kv_pool == kv_pool_, "the plan was made for another KV pool");
  require(tokens.size() == plan.rows(), "the batch needs one token for each row");
  require(outputs.logit_rows == logit_rows.size() && outputs.logits.stride == width_,
          "logits must be [logit_rows, vocabulary]");
  require(outputs.features.stride == architecture_.feature_size &&
              (architecture_.feature_size == 0 || outputs.feature_rows == plan.rows()),
          "features must be [rows, feature size]");
  check_states(states, plan.rows());
  for (const std::int64_t token : tokens) checked_index(token, architecture_.vocab_size, "token");
  for (const std::int64_t row : logit_rows) checked_index(row, plan.rows(), "logit row");
  for (const size_t place : mixtures_) {
    require(exchange || !std::get<Mixture>(architecture_.operations[place]).is_sharded(),
            "sharded experts need an exchange");
  }
  const RowMasks row_masks(plan, mask, max_context_);
  return forward(*context_, architecture_, {plan, row_masks, tokens, logit_rows, states, exchange}, outputs);
}

void Program::run_experts(size_t mixture, Rows x, const Integers& experts, Rows outputs) {
  const auto held = context_->pool.lock();
  const size_t place = mixtures_[checked_index(mixture, mixtures_.size(), "mixture")];
  const Mixture& own = std::get<Mixture>(architecture_.operations[place]);
  require(x.stride == own.router.inputs && outputs.stride == x.stride,
          "experts take rows of the hidden width");
  for (const std::int64_t expert : experts) {
    require(expert >= 0 && static_cast<size_t>(expert) - own.first < own.experts.size(),
            "this rank does not hold the expert");
  }
  apply_experts(*context_, own, x, experts, 1, outputs);
}

}  // namespace specphase
