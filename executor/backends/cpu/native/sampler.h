// This is the keyed Gumbel sampler of executor/backends/gumbel.py, run one row at a time.
#pragma once

#include <vector>

#include "context.h"

namespace specphase {

struct Logits {
  const float* data;  // [rows][vocab_size]
  size_t rows, vocab_size;
};

// The defaults are greedy, with every filter off.
struct Draw {
  std::uint64_t key = 0;
  float temperature = 0, min_p = 0;
  std::int64_t top_k = INT64_MAX;
  float top_p = 1;
};

// `draws` is [rows], and `chosen` [rows][count], best first. Ties go to the lowest id, and NaN ranks as -inf.
void choose(Context& context, const Logits& logits, const std::vector<Draw>& draws, size_t count,
            std::int64_t* chosen);

// `normalizers` is [rows].
void log_normalizers(Context& context, const Logits& logits, float* normalizers);

}  // namespace specphase
