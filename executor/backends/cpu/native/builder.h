// A builder collects one model's weights and operations. It checks that they fit together, so kernels need
// not.
#pragma once

#include <memory>
#include <tuple>

#include "context.h"
#include "operations.h"

namespace specphase {

struct Storage;

class Builder {
 public:
  using Floats = std::vector<float>;
  // These are the numbers of its gate, up and down matrices, and their biases side by side, if it has any.
  using ExpertParts = std::tuple<size_t, size_t, size_t, Floats>;

  Builder(std::shared_ptr<Context> context, float logit_cap);
  Builder(const Builder&) = delete;

  // Returns the number by which the operations name the matrix. The functions of packing.h fill it.
  size_t new_matrix(size_t outputs, size_t inputs, Format format, float factor);
  // These two copy nothing, so the lender must outlive this builder. Borrowed caches can only be read.
  size_t borrow_matrix(const Builder& lender, size_t matrix);
  void borrow_caches(const Builder& lender);
  const Matrix& matrix_at(size_t matrix) const;
  Context& context() const { return *context_; }
  size_t weight_bytes() const;
  // Returns the number by which `attend` names the rope.
  size_t new_rope(Floats frequencies, float factor);

  // Each appends one operation.
  void embed(size_t table);
  void join_embedding(size_t table, Floats norm, float eps, float scale);
  void add_norm(Floats weight, float eps);
  void norm(Floats weight, float eps);
  void head_norm(std::vector<std::pair<size_t, Floats>> runs, float eps);
  void bias(Floats values);
  void scale(float factor, bool with_residual);
  void gate(Gate gate);
  void save(size_t buffer);
  void split(size_t buffer, size_t width);
  void restore(size_t buffer, std::vector<std::pair<size_t, size_t>> columns);
  void add(size_t buffer);
  void multiply(size_t buffer, Activation activation);
  void tap(std::optional<size_t> buffer);
  void linear(const std::vector<size_t>& parts);
  void cheap_head(size_t matrix);
  void attend(size_t cache, size_t heads, size_t kv_heads, size_t head_dim, float scale,
              std::optional<size_t> window, std::optional<float> soft_cap, bool causal,
              std::optional<size_t> rope, Floats sinks, bool writes);
  void append_kv(size_t cache, size_t kv_heads, size_t head_dim, std::optional<size_t> window,
                 std::optional<size_t> rope);
  void start_block();
  void convolve_block(Floats weights, size_t sides, size_t side, size_t buffer);
  void convolve(size_t channels, Floats weights, Activation activation);
  void delta_rule(size_t key_heads, size_t value_heads, size_t key_dim, size_t value_dim, Floats log_rates,
                  Floats time_biases, bool tiled);
  void mixture(size_t router, const std::vector<ExpertParts>& experts, size_t first, size_t top_k,
               bool normalized, Gate gate, std::optional<size_t> router_input, Floats router_bias,
               Floats expert_scales);
  void gather(size_t ranks);
  void keep_logit_rows();
  void take_states(size_t width, std::optional<size_t> projection, std::vector<Floats> norms, float eps);

 protected:
  template <class Kind>
  bool ends_with() const {
    return !architecture_.operations.empty() && std::holds_alternative<Kind>(architecture_.operations.back());
  }

  std::shared_ptr<Context> context_;
  Architecture architecture_;
  std::vector<size_t> mixtures_;  // These are their places among the operations.
  size_t width_ = 0;              // x has this width after the last operation.
  bool keeps_logit_rows_ = false;
  const Builder* lender_ = nullptr;   // The caches are this one's, if there is one.
  std::shared_ptr<Storage> storage_;  // It is sized for the operations so far, so a new one drops it.

 private:
  void append(Operation operation, size_t width);
  void append_for_rows(RowOperation operation, size_t width);
  void require_start() const;
  void require_every_row(const std::string& operation) const;
  const Matrix& table_at(size_t table);
  size_t width_of(size_t buffer) const;
  void fill(size_t buffer, size_t width);
  void check_head(size_t head_dim, std::optional<size_t> rope) const;
  void find_cache(size_t cache, Attend& attend);
  StatePlace new_state(size_t state_floats, size_t input_size);

  Arena weights_;
  std::vector<Matrix> matrices_;
  size_t borrowed_bytes_ = 0;
  std::vector<size_t> buffer_widths_;  // These are as of the last operation. An unfilled buffer has 0.
  std::vector<Attend> caches_;         // Each is known by the operation that writes it.
};

}  // namespace specphase
