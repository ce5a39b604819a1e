#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "matrix.h"
#include "row_operations.h"

namespace specphase {

Routing route(Context& context, const Mixture& mixture, Rows scores, size_t rows) {
  const size_t all = mixture.router.outputs, top_k = mixture.top_k;
  Routing routing{Integers(rows * top_k), std::vector<float>(rows * top_k)};
  std::vector<Integers> rankings(context.pool.threads(), Integers(all));
  context.pool.each(rows, [&](size_t row, size_t thread) {
    float* const score = row_of(scores, row);
    add_to(score, mixture.router_bias);
    // NaN has no order. The row's weights become NaN either way.
    std::replace_if(score, score + all, [](float value) { return std::isnan(value); }, INFINITY);
    Integers& ranking = rankings[thread];
    std::iota(ranking.begin(), ranking.end(), 0);
    std::nth_element(ranking.begin(), ranking.begin() + (top_k - 1), ranking.end(),
                     [&](auto a, auto b) { return score[a] > score[b] || (score[a] == score[b] && a < b); });
    std::sort(ranking.begin(), ranking.begin() + top_k);

    const float top = context.kernels.maximum(score, all);
    float* const weights = &routing.weights[row * top_k];
    for (size_t pick = 0; pick < top_k; ++pick) {
      routing.experts[row * top_k + pick] = ranking[pick];
      weights[pick] = std::exp(score[ranking[pick]] - top);
    }
    const double total = mixture.normalized ? std::accumulate(weights, weights + top_k, 0.0)
                                            : context.kernels.sum_exp(score, all, top);
    for (size_t pick = 0; pick < top_k; ++pick) {
      weights[pick] /= static_cast<float>(total);
      if (!mixture.expert_scales.empty()) weights[pick] *= mixture.expert_scales[ranking[pick]];
    }
  });
  return routing;
}

void apply_experts(Context& context, const Mixture& mixture, Rows x, const Integers& experts,
                   size_t picks_per_row, Rows outputs) {
  const size_t picks = experts.size(), hidden = mixture.width(), inner = mixture.experts[0].down.inputs;
  std::vector<size_t> order(picks);  // This puts each expert's picks side by side.
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return experts[a] < experts[b]; });
  const auto expert_at = [&](size_t place) -> const Expert& {
    return mixture.experts[experts[order[place]] - mixture.first];
  };
  std::vector<Product> gates, ups, downs;
  bool ups_are_like_gates = true;
  for (size_t begin = 0, end = 0; begin < picks; begin = end) {
    while (end < picks && experts[order[end]] == experts[order[begin]]) ++end;
    const Expert& expert = expert_at(begin);
    gates.push_back({&expert.gate, begin, end, 0});
    ups.push_back({&expert.up, begin, end, inner});
    downs.push_back({&expert.down, begin, end, 0});
    ups_are_like_gates &= expert.up.format.codes == expert.gate.format.codes;
  }

  const size_t stride = operand_stride_for(std::max(hidden, 2 * inner));
  const Rows operands{context.expert_activations.reserve(2 * picks * stride), stride};
  const Rows results{row_of(operands, picks), stride};
  const Kernels& kernels = context.kernels;
  const auto encode_for = [&](Matrix Expert::* matrix) {
    context.pool.each(picks, [&](size_t place, size_t) {
      const float* const input = row_of(x, order[place] / picks_per_row);
      kernels.encode(input, hidden, (expert_at(place).*matrix).format.codes, row_of(operands, place));
    });
  };
  encode_for(&Expert::gate);
  multiply_rows(context, gates, operands, results);
  if (!ups_are_like_gates) encode_for(&Expert::up);
  multiply_rows(context, ups, operands, results);
  context.pool.each(picks, [&](size_t place, size_t) {
    const Expert& expert = expert_at(place);
    float* const result = row_of(results, place);
    add_to(result, expert.gate_up_bias);
    apply_gate(kernels, mixture.gate, result, inner);
    kernels.encode(result, inner, expert.down.format.codes, row_of(operands, place));
  });
  multiply_rows(context, downs, operands, results);
  context.pool.each(picks, [&](size_t place, size_t) {
    add_to(row_of(results, place), expert_at(place).down_bias);
    std::copy_n(row_of(results, place), hidden, row_of(outputs, order[place]));
  });
}

}  // namespace specphase
