// Runs the attention of one forward, a layer at a time.
#pragma once

#include <deque>

#include "plan.h"

namespace specphase {

// This is what the attention kernel was really given. `plan-before-run` holds it against the plan.
struct AttentionReport {
  std::vector<size_t> rows, kv_lens;      // [requests]
  std::vector<AttentionSettings> layers;  // They are in the order in which they ran.
};

class AttentionLayers {
 public:
  // `turns` is room for each row's cosines and sines, as wide as `turn_floats` says.
  AttentionLayers(Context& context, const Architecture& architecture, const Plan& plan,
                  const RowMasks& row_masks, Rows turns);

  static size_t turn_floats(const Architecture& architecture);

  // Fills `outputs`, and rotates `x` on the way.
  void apply(const Attend& attend, Rows x, Rows outputs);

  const AttentionReport& report() const { return report_; }

 private:
  void rotate_and_append(const Attend& attend, Rows x) const;

  Context& context_;
  const Architecture& architecture_;
  const Plan& plan_;
  std::deque<RowMasks> row_masks_;  // Each pool's count from its own origins.
  std::vector<Rows> turns_;         // Each rope has [rows][cosines, sines][frequencies].
  AttentionReport report_;
};

}  // namespace specphase
