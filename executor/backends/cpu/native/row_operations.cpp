#include "row_operations.h"

#include <algorithm>
#include <functional>

namespace specphase {
namespace {

void scale(float* x, size_t count, float factor) {
  for (size_t i = 0; i < count; ++i) x[i] *= factor;
}

struct Row {
  float* buffer(size_t number) const { return row_of(registers.buffers[number], row); }

  void operator()(const Embed& embed) const {
    kernels.decode(embed.table, registers.tokens[row], x);
    std::fill_n(buffer(kResidual), embed.table.inputs, 0.f);
  }

  void operator()(const JoinEmbedding& join) const {
    std::copy_n(x, width, x + width);
    kernels.decode(join.table, registers.tokens[row], x);
    if (join.norm.empty()) return scale(x, width, join.scale);
    kernels.norm(x, join.norm.data(), width, join.eps);
  }

  void operator()(const AddNorm& norm) const {
    kernels.add_norm(x, buffer(kResidual), norm.weight.data(), width, norm.eps);
  }

  void operator()(const Norm& norm) const {
    const size_t size = norm.weight.size();
    for (size_t part = 0; part < norm.count; ++part) {
      kernels.norm(x + norm.column + part * size, norm.weight.data(), size, norm.eps);
    }
  }

  void operator()(const Bias& bias) const { add_to(x, bias.values); }

  void operator()(const Scale& by) const {
    scale(x, width, by.factor);
    if (by.with_residual) scale(buffer(kResidual), width, by.factor);
  }

  void operator()(const Gate& gate) const { apply_gate(kernels, gate, x, width / 2); }

  void operator()(const Save& save) const { std::copy(x + save.column, x + width, buffer(save.buffer)); }

  void operator()(const Restore& restore) const {
    const float* const source = buffer(restore.buffer);
    float* next = x;
    for (const auto& [begin, end] : restore.columns) next = std::copy(source + begin, source + end, next);
  }

  void operator()(const Add& add) const { std::transform(x, x + width, buffer(add.buffer), x, std::plus()); }

  void operator()(const Multiply& multiply) const {
    const float* const gates = buffer(multiply.buffer);
    if (!multiply.broadcasts) return kernels.gate(multiply.activation, gates, x, width, x);
    float factor = 1;
    kernels.gate(multiply.activation, gates, &factor, 1, &factor);
    scale(x, width, factor);
  }

  void operator()(const Tap& tap) const {
    std::copy_n(tap.buffer ? buffer(*tap.buffer) : x, tap.width,
                row_of(registers.features, row) + tap.column);
  }

  const Kernels& kernels;
  const Registers& registers;
  size_t row;
  float* x;
  size_t width;
};

}  // namespace

void apply_to_row(const Kernels& kernels, const RowOperations& operations, const Registers& registers,
                  size_t row) {
  for (const auto& [operation, width] : operations.operations) {
    std::visit(Row{kernels, registers, row, row_of(registers.x, row), width}, operation);
  }
}

void add_to(float* x, const std::vector<float>& values) {
  std::transform(x, x + values.size(), values.begin(), x, std::plus());
}

void apply_gate(const Kernels& kernels, const Gate& gate, float* x, size_t count) {
  if (gate.limit > 0) return kernels.clamped_gate(x, count, gate.alpha, gate.limit);
  kernels.gate(gate.activation, x, x + count, count, x);
}

}  // namespace specphase
