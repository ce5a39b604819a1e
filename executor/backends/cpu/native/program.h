// A program holds one model's operations, weights and KV pool. It checks everything, so kernels need not.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "context.h"
#include "forward.h"
#include "matrix.h"
#include "operations.h"
#include "plan.h"

namespace specphase {

class Program {
 public:
  Program(std::shared_ptr<Context> context, size_t layers, size_t heads, size_t kv_heads,
          std::vector<float> rope_frequencies, float logit_cap);
  Program(const Program&) = delete;

  // Returns the number by which the operations name the matrix. The functions of packing.h fill it.
  size_t new_matrix(size_t outputs, size_t inputs, Format format, float factor);
  const Matrix& matrix_at(size_t matrix) const;
  Context& context() const { return *context_; }
  size_t weight_bytes() const;

  // Each appends one operation.
  void embed(size_t matrix);
  void add_norm(std::vector<float> weight, float eps);
  void norm(std::vector<float> weight, float eps);
  void bias(std::vector<float> values);
  void scale(float factor);
  void head_norm(std::vector<float> queries, std::vector<float> keys, float eps);
  void linear(const std::vector<size_t>& parts);
  void cheap_head(size_t matrix);
  void attend(size_t layer, float scale, std::optional<size_t> window, std::optional<float> soft_cap,
              bool rotates);
  void gate(bool is_gelu);
  // Each expert is the numbers of its gate, up and down matrices.
  void mixture(size_t router, const std::vector<std::array<size_t, 3>>& experts, size_t first, size_t top_k,
               bool normalized);
  void keep_logit_rows();
  void tap(bool from_x);
  void overwrite(bool onto_x);
  void take_states(size_t projection, std::vector<std::vector<float>> norms, float eps);
  void join_embedding(size_t table, std::vector<float> norm, float eps);

  void allocate(size_t pages, size_t page_size, size_t max_context);
  void move(const Integers& sources, const Integers& destinations);
  Plan plan(const Batch& batch) const;
  Report run(const Plan& plan, const Integers& tokens, const std::optional<Mask>& mask,
             const Integers& logit_rows, const States& states, const Outputs& outputs,
             const Exchange& exchange);
  // Row i of `outputs` becomes that of expert `experts[i]`, which this rank holds, for row i of `x`.
  void run_experts(size_t mixture, Rows x, const Integers& experts, Rows outputs);

 private:
  template <class Kind>
  bool ends_with() const {
    return std::holds_alternative<Kind>(architecture_.operations.back());
  }
  void check_states(const States& states, size_t rows) const;
  void append(Operation operation, size_t width);

  std::shared_ptr<Context> context_;
  Architecture architecture_;
  Arena weights_;
  std::vector<Matrix> matrices_;
  std::vector<size_t> mixtures_;  // These are their places among the operations.
  size_t width_ = 0;              // x has this width after the last operation.
  bool keeps_logit_rows_ = false;
  std::shared_ptr<KvPool> kv_pool_;
  size_t max_context_ = 0;
};

}  // namespace specphase
