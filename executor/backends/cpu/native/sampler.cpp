#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "require.h"

namespace specphase {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();

struct Candidate {
  float score;
  std::uint32_t token;
};

constexpr auto better = [](const Candidate& a, const Candidate& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
};

class RowSampler {
 public:
  static constexpr size_t kScratchPerToken = 3 + sizeof(Candidate) / sizeof(float);

  RowSampler(const Kernels& kernels, size_t vocab_size, float* scratch)
      : kernels_(kernels),
        size_(vocab_size),
        scores_(scratch),
        uniforms_(scores_ + size_),
        ceilings_(uniforms_ + size_),
        heap_(reinterpret_cast<Candidate*>(ceilings_ + size_)) {}

  void choose(const float* logits, const Draw& draw, size_t count, std::int64_t* chosen) {
    if (draw.temperature > 0) {
      kernels_.temper(logits, size_, draw.temperature, kImpossible, scores_);
      filter(draw);
      kernels_.draw(draw.key, scores_, size_, uniforms_, ceilings_);
      keep_best(ceilings_, count,
                [this](size_t token) { return scores_[token] - std::log(-std::log1p(-uniforms_[token])); });
    } else {
      keep_best(logits, count, [logits](size_t token) { return std::fmax(logits[token], kImpossible); });
    }
    std::sort_heap(heap_, heap_ + count, better);
    for (size_t rank = 0; rank < count; ++rank) chosen[rank] = heap_[rank].token;
  }

 private:
  // Leaves the best tokens in the heap, worst on top. Scores only those whose ceiling would get them in.
  template <class Score>
  void keep_best(const float* ceilings, size_t count, const Score& score) {
    const auto candidate = [&](size_t token) {
      return Candidate{score(token), static_cast<std::uint32_t>(token)};
    };
    for (size_t token = 0; token < count; ++token) heap_[token] = candidate(token);
    std::make_heap(heap_, heap_ + count, better);
    const auto next = [&](size_t from) { return kernels_.find_above(ceilings, from, size_, heap_->score); };
    for (size_t token = next(count); token < size_; token = next(token + 1)) {
      const Candidate challenger = candidate(token);
      if (!better(challenger, *heap_)) continue;
      std::pop_heap(heap_, heap_ + count, better);
      heap_[count - 1] = challenger;
      std::push_heap(heap_, heap_ + count, better);
    }
  }

  void filter(const Draw& draw) {
    const bool limits_count = static_cast<size_t>(draw.top_k) < size_;
    if (!(draw.min_p > 0 || limits_count || draw.top_p < 1)) return;
    const float top = kernels_.maximum(scores_, size_);
    if (draw.min_p > 0) drop_below(top + std::log(draw.min_p));
    if (limits_count) {
      keep_best(scores_, draw.top_k, [this](size_t token) { return scores_[token]; });
      drop_below(heap_->score);
    }
    if (draw.top_p < 1) drop_below(std::isfinite(top) ? nucleus_floor(top, draw.top_p) : top);
  }

  void drop_below(float floor) { kernels_.temper(scores_, size_, 1, floor, scores_); }

  // Finds the score at which the best tokens' probabilities first add up to `top_p`.
  float nucleus_floor(float top, float top_p) {
    const double total = kernels_.sum_exp(scores_, size_, top);
    // Tokens below this hold less than 1 - top_p even all together.
    const float negligible = top + static_cast<float>(std::log(total * (1 - top_p) / size_));
    const float bar = std::nextafter(std::min(top, negligible), kImpossible);
    float *begin = ceilings_, *end = begin;  // They are free until the noise is drawn.
    const auto next = [&](size_t from) { return kernels_.find_above(scores_, from, size_, bar); };
    for (size_t token = next(0); token < size_; token = next(token + 1)) *end++ = scores_[token];

    for (double missing = total * top_p; end - begin > 1;) {
      float* const middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, std::greater<>());
      const double mass = kernels_.sum_exp(begin, middle - begin, top);
      if (mass >= missing) {
        end = middle;
      } else {
        missing -= mass;
        begin = middle;
      }
    }
    return *begin;
  }

  const Kernels& kernels_;
  const size_t size_;
  float *const scores_, *const uniforms_, *const ceilings_;  // [size_]
  Candidate* const heap_;                                    // [size_]
};

}  // namespace

void choose(Context& context, const Logits& logits, const std::vector<Draw>& draws, size_t count,
            std::int64_t* chosen) {
  const size_t size = logits.vocab_size;
  require(size <= UINT32_MAX, "token ids must fit 32 bits");
  require(count > 0 && count <= size, "the count must be from 1 to the vocabulary's size");
  for (const Draw& draw : draws) require(draw.top_k > 0, "top_k must be at least 1");
  const auto held = context.pool.lock();
  const Rows scratch = context.thread_scratch(size * RowSampler::kScratchPerToken);
  context.pool.each(logits.rows, [&](size_t row, size_t thread) {
    RowSampler(context.kernels, size, row_of(scratch, thread))
        .choose(logits.data + row * size, draws[row], count, chosen + row * count);
  });
}

void log_normalizers(Context& context, const Logits& logits, float* normalizers) {
  const auto held = context.pool.lock();
  context.pool.each(logits.rows, [&](size_t row, size_t) {
    const float* values = logits.data + row * logits.vocab_size;
    const float top = context.kernels.maximum(values, logits.vocab_size);
    const double total = context.kernels.sum_exp(values, logits.vocab_size, std::isfinite(top) ? top : 0);
    normalizers[row] = static_cast<float>(top + std::log(total));
  });
}

}  // namespace specphase
