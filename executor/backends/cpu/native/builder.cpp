#include "builder.h"

#include <algorithm>
#include <cmath>

#include "cheap_head.h"
#include "matrix.h"
#include "recurrent_kernels.h"
#include "require.h"
#include "tuning.h"

namespace specphase {
namespace {

constexpr size_t kMostBuffers = 64;

}  // namespace

Builder::Builder(std::shared_ptr<Context> context, float logit_cap)
    : context_(std::move(context)), architecture_{logit_cap} {}

size_t Builder::new_matrix(size_t outputs, size_t inputs, Format format, float factor) {
  matrices_.push_back(allocate_matrix(weights_, outputs, inputs, format, factor));
  return matrices_.size() - 1;
}

size_t Builder::borrow_matrix(const Builder& lender, size_t matrix) {
  require(lender.context_ == context_, "a lender must have the same context");
  borrowed_bytes_ += bytes_of(matrices_.emplace_back(lender.matrix_at(matrix)));
  return matrices_.size() - 1;
}

void Builder::borrow_caches(const Builder& lender) {
  require(lender.context_ == context_, "a lender must have the same context");
  require(architecture_.operations.empty(), "caches must be borrowed before the first operation");
  lender_ = &lender;
  caches_ = lender.caches_;
  architecture_.pools = lender.architecture_.pools;
}

const Matrix& Builder::matrix_at(size_t matrix) const {
  return matrices_[checked_index(matrix, matrices_.size(), "matrix")];
}

size_t Builder::weight_bytes() const {
  size_t bytes = 0;
  for (const Matrix& matrix : matrices_) bytes += bytes_of(matrix);
  return bytes - borrowed_bytes_;
}

size_t Builder::new_rope(Floats frequencies, float factor) {
  architecture_.ropes.push_back({std::move(frequencies), factor});
  return architecture_.ropes.size() - 1;
}

void Builder::require_start() const {
  require(!architecture_.operations.empty(), "TakeStates or Embed must be the first operation");
}

void Builder::require_every_row(const std::string& operation) const {
  require(!keeps_logit_rows_, (operation + " needs every row, so it cannot follow KeepLogitRows").c_str());
}

void Builder::append(Operation operation, size_t width) {
  storage_.reset();
  require(!ends_with<CheapHead>(), "a cheap head must be the last operation");
  architecture_.operations.push_back(std::move(operation));
  architecture_.widths.push_back(width);
  architecture_.widest = std::max(architecture_.widest, width_);
  width_ = width;
}

void Builder::append_for_rows(RowOperation operation, size_t width) {
  if (!std::holds_alternative<Embed>(operation)) require_start();
  if (!ends_with<RowOperations>()) append(RowOperations{}, width_);
  std::get<RowOperations>(architecture_.operations.back())
      .operations.emplace_back(std::move(operation), width_);
  architecture_.widest = std::max(architecture_.widest, width);
  architecture_.widths.back() = width_ = width;
}

// A token must lie in every table.
const Matrix& Builder::table_at(size_t table) {
  require_every_row("An embedding");
  const Matrix& matrix = matrix_at(table);
  size_t& vocab_size = architecture_.vocab_size;
  vocab_size = vocab_size ? std::min(vocab_size, matrix.outputs) : matrix.outputs;
  return matrix;
}

size_t Builder::width_of(size_t buffer) const {
  require_start();
  require(buffer < buffer_widths_.size() && buffer_widths_[buffer] > 0,
          "a buffer is read before it is filled");
  return buffer_widths_[buffer];
}

void Builder::fill(size_t buffer, size_t width) {
  const size_t count = std::max(buffer_widths_.size(), checked_index(buffer, kMostBuffers, "buffer") + 1);
  std::vector<size_t>& widest = architecture_.widest_buffers;
  buffer_widths_.resize(count);
  widest.resize(count);
  buffer_widths_[buffer] = width;
  widest[buffer] = std::max(widest[buffer], width);
}

void Builder::embed(size_t table) {
  const Matrix& matrix = table_at(table);
  append_for_rows(Embed{matrix}, matrix.inputs);
  fill(kResidual, width_);
}

void Builder::join_embedding(size_t table, Floats norm, float eps, float scale) {
  const Matrix& matrix = table_at(table);
  require(matrix.inputs == width_ && (norm.empty() || norm.size() == width_),
          "JoinEmbedding needs the hidden width");
  append_for_rows(JoinEmbedding{matrix, std::move(norm), eps, scale}, 2 * width_);
}

void Builder::add_norm(Floats weight, float eps) {
  require(width_ == width_of(kResidual) && weight.size() == width_, "AddNorm needs the hidden width");
  append_for_rows(AddNorm{std::move(weight), eps}, width_);
}

void Builder::norm(Floats weight, float eps) {
  require(weight.size() == width_, "Norm needs a weight for each value");
  append_for_rows(Norm{0, 1, std::move(weight), eps}, width_);
}

void Builder::head_norm(std::vector<std::pair<size_t, Floats>> runs, float eps) {
  size_t column = 0;
  for (auto& [count, weight] : runs) {
    const size_t width = checked_product(count, weight.size());
    require(width > 0 && width <= width_ - column, "HeadNorm's heads must lie within x");
    append_for_rows(Norm{column, count, std::move(weight), eps}, width_);
    column += width;
  }
}

void Builder::bias(Floats values) {
  require(values.size() == width_, "Bias needs one for each value");
  append_for_rows(Bias{std::move(values)}, width_);
}

void Builder::scale(float factor, bool with_residual) {
  require(!with_residual || width_ == width_of(kResidual), "ScaleStream needs the hidden width");
  append_for_rows(Scale{factor, with_residual}, width_);
}

void Builder::gate(Gate gate) {
  require(width_ % 2 == 0, "a gate needs an even width");
  append_for_rows(gate, width_ / 2);
}

void Builder::save(size_t buffer) {
  fill(buffer, width_);
  append_for_rows(Save{buffer, 0}, width_);
}

void Builder::split(size_t buffer, size_t width) {
  require(width > 0 && width < width_, "Split must leave columns on both sides");
  fill(buffer, width);
  append_for_rows(Save{buffer, width_ - width}, width_ - width);
}

void Builder::restore(size_t buffer, std::vector<std::pair<size_t, size_t>> columns) {
  const size_t held = width_of(buffer);
  if (columns.empty()) columns.emplace_back(0, held);
  size_t width = 0;
  for (const auto& [begin, end] : columns) {
    require(begin < end && end <= held, "Restore's columns must lie within the buffer");
    width += end - begin;
  }
  append_for_rows(Restore{buffer, std::move(columns)}, width);
}

void Builder::add(size_t buffer) {
  require(width_of(buffer) == width_, "Add needs a buffer as wide as x");
  append_for_rows(Add{buffer}, width_);
}

void Builder::multiply(size_t buffer, Activation activation) {
  const size_t held = width_of(buffer);
  require(held == width_ || held == 1, "Multiply needs a buffer as wide as x, or of one column");
  append_for_rows(Multiply{buffer, activation, held == 1}, width_);
}

void Builder::tap(std::optional<size_t> buffer) {
  require_every_row("Tap");
  const size_t width = buffer ? width_of(*buffer) : width_;
  append_for_rows(Tap{buffer, architecture_.feature_size, width}, width_);
  architecture_.feature_size += width;
}

void Builder::linear(const std::vector<size_t>& parts) {
  require(!parts.empty(), "a Linear needs a matrix");
  Linear linear;
  size_t outputs = 0;
  for (const size_t part : parts) {
    require(matrix_at(part).inputs == width_, "a Linear's inputs differ from the width before it");
    outputs += linear.parts.emplace_back(matrix_at(part)).outputs;
  }
  append(std::move(linear), outputs);
}

void Builder::cheap_head(size_t matrix) {
  const Matrix exact = matrix_at(matrix);
  require(exact.inputs == width_ && keeps_logit_rows_ && exact.outputs >= tuning::kStreams * kPanel,
          "a cheap head follows KeepLogitRows, and needs a group of outputs");
  CheapHead head = make_cheap_head(*context_, weights_, exact);
  matrices_.push_back(head.coarse);
  append(std::move(head), exact.outputs);
}

void Builder::attend(size_t cache, size_t heads, size_t kv_heads, size_t head_dim, float scale,
                     std::optional<size_t> window, std::optional<float> soft_cap, bool causal,
                     std::optional<size_t> rope, Floats sinks, bool writes) {
  require_every_row("Attend");
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0, "heads must be a multiple of KV heads");
  check_head(head_dim, rope);
  require(heads <= width_ && width_ == checked_product(heads + (writes ? 2 * kv_heads : 0), head_dim),
          "Attend needs queries, keys and values, or only queries if it writes nothing");
  require(window.value_or(1) > 0 && soft_cap.value_or(1) > 0, "a window or soft cap must be positive");
  require(sinks.empty() || sinks.size() == heads, "each head needs one sink");
  const AttentionSettings settings{scale, window.value_or(0), soft_cap.value_or(0), causal};
  Attend attend{0, 0, heads, kv_heads, head_dim, settings, rope, std::move(sinks), writes};
  find_cache(cache, attend);
  append(std::move(attend), heads * head_dim);
}

void Builder::append_kv(size_t cache, size_t kv_heads, size_t head_dim, std::optional<size_t> window,
                        std::optional<size_t> rope) {
  require_every_row("Append");
  check_head(head_dim, rope);
  require(kv_heads > 0 && kv_heads <= width_ && width_ == checked_product(2 * kv_heads, head_dim),
          "Append needs keys and values");
  Attend attend{};
  attend.kv_heads = kv_heads;
  attend.head_dim = head_dim;
  attend.settings.window = window.value_or(0);
  attend.rope = rope;
  attend.writes = true;
  find_cache(cache, attend);
  append(std::move(attend), 0);
}

void Builder::start_block() {
  require_start();
  require_every_row("StartBlock");
  require(architecture_.block_start == 0, "StartBlock may come only once");
  architecture_.block_start = architecture_.operations.size();
  // No forward passes this point, so nothing is carried over it.
  std::fill(buffer_widths_.begin(), buffer_widths_.end(), 0);
  append(StartBlock{}, 0);
}

void Builder::convolve_block(Floats weights, size_t sides, size_t side, size_t buffer) {
  require_every_row("ConvolveBlock");
  require(width_ > 0 && !weights.empty() && weights.size() % width_ == 0,
          "each tap needs a weight for each channel");
  const size_t taps = weights.size() / width_, held = width_of(buffer);
  const size_t groups = side < sides ? held / sides / taps : 0;
  require(groups > 0 && held == sides * taps * groups && width_ % groups == 0,
          "ConvolveBlock's buffer must be [sides, taps, groups]");
  append(ConvolveBlock{std::move(weights), taps, groups, buffer, side * taps * groups}, width_);
}

void Builder::check_head(size_t head_dim, std::optional<size_t> rope) const {
  require(head_dim > 0 && head_dim % 2 == 0, "a head's size must be even");
  if (!rope) return;
  const Rope& own = architecture_.ropes[checked_index(*rope, architecture_.ropes.size(), "rope")];
  require(2 * own.frequencies.size() <= head_dim, "a rope cannot turn more than the whole head");
}

void Builder::find_cache(size_t cache, Attend& attend) {
  std::vector<PoolShape>& pools = architecture_.pools;
  const auto fits = [&](const PoolShape& pool) {
    return pool.window == attend.settings.window && pool.head_dim == attend.head_dim;
  };
  attend.pool = std::find_if(pools.begin(), pools.end(), fits) - pools.begin();
  require(!attend.writes || !lender_, "borrowed caches can only be read");
  // A block's layers write to the caches that Append has made.
  if (attend.writes && (architecture_.block_start == 0 || cache >= caches_.size())) {
    require(cache == caches_.size(), "caches are numbered in the order of the layers that write them");
    if (attend.pool == pools.size()) pools.push_back({attend.settings.window, attend.head_dim, 0});
    attend.first_head = pools[attend.pool].heads;
    pools[attend.pool].heads += attend.kv_heads;
    caches_.push_back(attend);
  } else {
    const Attend& writer = caches_[checked_index(cache, caches_.size(), "cache")];
    require(writer.pool == attend.pool && writer.kv_heads == attend.kv_heads,
            "layers that share a cache need the same sizes and window");
    attend.first_head = writer.first_head;
  }
}

StatePlace Builder::new_state(size_t state_floats, size_t input_size) {
  require_every_row("A recurrence");
  require(!lender_, "a model that borrows caches can have no states");
  const StatePlace place{architecture_.state_floats, architecture_.kept_floats, input_size};
  architecture_.state_floats += round_up(state_floats, kPanel);
  architecture_.kept_floats += round_up(input_size, kPanel);
  return place;
}

void Builder::convolve(size_t channels, Floats weights, Activation activation) {
  require(channels > 0 && channels <= width_, "a convolution's channels must lie within x");
  require(!weights.empty() && weights.size() % channels == 0, "each tap needs a weight for each channel");
  const StatePlace place = new_state(weights.size() - channels, channels);
  append(Convolve{place, std::move(weights), activation}, width_);
}

void Builder::delta_rule(size_t key_heads, size_t value_heads, size_t key_dim, size_t value_dim,
                         Floats log_rates, Floats time_biases, bool tiled) {
  require(key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0,
          "value heads must be a multiple of key heads");
  require(log_rates.size() == value_heads && time_biases.size() == value_heads,
          "each value head needs a rate and a time bias");
  require(key_dim > 0 && value_dim > 0 && std::max(key_dim, value_dim) < width_ &&
              width_ == 2 * key_heads * key_dim + value_heads * (value_dim + 2),
          "DeltaRule needs queries, keys, values, b and a");
  Floats rates = std::move(log_rates);
  for (float& rate : rates) rate = std::exp(rate);
  const StatePlace place = new_state(value_heads * key_dim * round_up(value_dim, kStateColumnStep), width_);
  append(DeltaRule{place, key_heads, value_heads, key_dim, value_dim, rates, std::move(time_biases), tiled},
         value_heads * value_dim);
}

void Builder::mixture(size_t router, const std::vector<ExpertParts>& experts, size_t first, size_t top_k,
                      bool normalized, Gate gate, std::optional<size_t> router_input, Floats router_bias,
                      Floats expert_scales) {
  Mixture mixture{matrix_at(router), {},          first,        top_k, normalized, gate,
                  router_input,      router_bias, expert_scales};
  const size_t all = mixture.router.outputs;
  require(mixture.router.inputs == (router_input ? width_of(*router_input) : width_),
          "a router's inputs differ from the width before it");
  require(top_k > 0 && top_k <= all && !experts.empty() && first < all && experts.size() <= all - first,
          "the experts held and chosen must be among the router's");
  require((router_bias.empty() || router_bias.size() == all) &&
              (expert_scales.empty() || expert_scales.size() == all),
          "a router's biases and scales need one for each expert");
  for (const auto& [gates, up, down, biases] : experts) {
    Expert& expert =
        mixture.experts.emplace_back(Expert{matrix_at(gates), matrix_at(up), matrix_at(down), {}, {}});
    const size_t inner = mixture.experts.front().down.inputs;
    require(expert.gate.inputs == width_ && expert.up.inputs == width_ && expert.down.outputs == width_ &&
                expert.gate.outputs == inner && expert.up.outputs == inner && expert.down.inputs == inner,
            "experts must all be alike, and keep the width");
    if (biases.empty()) continue;
    require(biases.size() == 2 * inner + width_, "an expert's biases need one for each output");
    expert.gate_up_bias.assign(biases.begin(), biases.end() - width_);
    expert.down_bias.assign(biases.end() - width_, biases.end());
  }
  append(std::move(mixture), width_);
  mixtures_.push_back(architecture_.operations.size() - 1);
  architecture_.widest = std::max(architecture_.widest, all);
}

void Builder::gather(size_t ranks) {
  require(ranks > 0 && width_ > 0, "Gather needs ranks and columns");
  append(Gather{ranks}, checked_product(ranks, width_));
}

void Builder::keep_logit_rows() {
  require_start();
  require(!keeps_logit_rows_, "KeepLogitRows may come only once");
  append(KeepLogitRows{buffer_widths_}, width_);
  keeps_logit_rows_ = true;
}

void Builder::take_states(size_t width, std::optional<size_t> projection, std::vector<Floats> norms,
                          float eps) {
  require(architecture_.operations.empty(), "TakeStates can only be the first operation");
  const std::optional<Matrix> matrix = projection ? std::optional(matrix_at(*projection)) : std::nullopt;
  const size_t features = matrix ? matrix->inputs : width;
  require(width > 0 && (!matrix || matrix->outputs == width), "a projection must give the states' width");
  for (const Floats& norm : norms) {
    require(matrix && norm.size() * norms.size() == features, "the norms must share the features equally");
  }
  append(TakeStates{matrix, std::move(norms), eps}, width);
  fill(kResidual, width_);
  architecture_.widest = std::max(features, width_);
}

}  // namespace specphase
