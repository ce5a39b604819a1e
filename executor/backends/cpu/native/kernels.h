// What each instruction set provides.
//
// Plain data only: the linker could pick a wide unit's copy of an inline function for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specphase {

using std::size_t;

// Two bfloat16 values, of which the first is the low half, or a word of quantised integers.
using Pair = std::uint32_t;

// A bfloat16 panel is [inputs / 2][kPanel] pairs: each cache line holds two inputs of kPanel outputs.
constexpr size_t kPanel = 16;

// A quantised panel is a run of stripes: one line with the bfloat16 scales of two blocks of inputs, then
// `bits` lines of codes for each block. Field f of a block's line l is its input f * bits + l, and a weight
// is (code - 2^(bits - 1)) * scale.
constexpr size_t kBlockInputs = 32, kStripeInputs = 2 * kBlockInputs;
template <size_t kBits>
constexpr size_t kStripeLines = 1 + 2 * kBits;

// Group g is panels g, g + groups, g + 2 * groups, ..., so that each stream runs on into the next group.
struct Matrix {
  Pair* panels;  // [kStreams * groups][lines][kPanel], padded with zeros.
  size_t outputs, inputs, groups, lines;
  size_t bits;  // Of a weight: 16 for bfloat16, 8 or 4.
};

struct Rows {
  float* data;
  size_t stride;
};

struct AttentionSettings {
  float scale;
  size_t window;   // 0 is off.
  float soft_cap;  // 0 is off.
};

// The slots that a row sees. Position p is slot p below `prefix`, and slot branch[p - prefix] from there.
struct Sight {
  size_t position, prefix;
  const size_t* branch;
};

// A request's slots from `slot` up to the next run's, which lie side by side in one panel of keys.
struct KeyRun {
  size_t slot, panel_offset, lane;
};

// Consecutive rows of one request, and the `group` query heads that share one KV head.
struct AttentionTask {
  Rows queries, outputs;  // [rows][group][head_dim]
  const Sight* sights;    // [rows]
  size_t rows, group, head_dim;
  size_t slots;  // Up to and including the last row's.
  const Pair *keys, *values;
  const KeyRun* runs;
  size_t run_count;
  const size_t* value_offsets;  // [slots]
  AttentionSettings settings;
};

struct Kernels {
  const char* name;

  // source: the kStripeInputs / 2 lines of a bfloat16 panel that become one stripe.
  void (*quantize)(const Pair* source, size_t bits, Pair* stripe);
  // Puts a row into the form that `multiply` reads beside weights of so many bits. `operand` holds `count`
  // floats, rounded up to kStripeInputs.
  void (*encode)(const float* row, size_t count, size_t bits, float* operand);
  // The columns of operands @ matrix.T that one group holds, for at most kBlockRows rows.
  void (*multiply)(const Matrix& matrix, size_t group, Rows operands, size_t rows, Rows outputs);

  size_t (*attention_scratch_floats)(size_t queries, size_t head_dim, size_t slots);
  void (*attend)(const AttentionTask& task, float* scratch);

  void (*add_norm)(float* x, float* residual, const float* weight, size_t count, float eps);
  // In place: [2 * count] becomes [count].
  void (*silu_gate)(float* x, size_t count);

  // Ignores NaN.
  float (*maximum)(const float* values, size_t count);
  double (*sum_exp)(const float* values, size_t count, float shift);
  // The first index from `begin` whose value exceeds `bar`, or `end`.
  size_t (*find_above)(const float* values, size_t begin, size_t end, float bar);
  // scores = logits / temperature, or -inf where that is NaN or below `floor`. May work in place.
  void (*temper)(const float* logits, size_t count, float temperature, float floor, float* scores);
  // Each token's uniform draw, and a bound that its score plus its Gumbel noise cannot exceed.
  void (*draw)(std::uint64_t key, const float* scores, size_t count, float* uniforms, float* ceilings);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace specphase
