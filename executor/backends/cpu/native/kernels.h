// Each instruction set provides these kernels.
//
// This header holds plain data only: the linker could pick a wide unit's copy of an inline function for every
// caller.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specphase {

using std::size_t;

// A pair is two bfloat16 values, of which the first is the low half, or a word of quantised integers.
using Pair = std::uint32_t;

// A bfloat16 panel is [inputs / 2][kPanel] pairs: each cache line holds two inputs of kPanel outputs.
constexpr size_t kPanel = 16;

enum class Format { kBf16, kInt8, kInt4, kNvfp4 };

// A quantised panel is a run of stripes: one line with the bfloat16 scales of two blocks of inputs, then each
// block's lines of codes. Field f of a block's line l is its input f * kLines + l.
//
// An integer weight is (code - kBias) * scale. An NVFP4 one is (kNvfp4Levels[code] - kBias) * scale, where
// the scale is half that of the checkpoint, which bfloat16 holds exactly.
template <Format kFormat>
struct Block {
  static constexpr size_t kBits = kFormat == Format::kInt8 ? 8 : 4;
  static constexpr size_t kInputs = kFormat == Format::kNvfp4 ? 16 : 32;
  static constexpr size_t kLines = kInputs * kBits / 32, kStripeLines = 1 + 2 * kLines;
  static constexpr Pair kBias = kFormat == Format::kNvfp4 ? 12 : 1 << (kBits - 1);
};
alignas(16) constexpr std::uint8_t kNvfp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                       12, 11, 10, 9,  8,  6,  4,  0};
// These are the sizes of an integer panel. No format's blocks and stripes are longer.
constexpr size_t kBlockInputs = 32, kStripeInputs = 2 * kBlockInputs;

// Group g is panels g, g + groups, g + 2 * groups, ..., so that each stream runs on into the next group.
struct Matrix {
  Pair* panels;  // [kStreams * groups][lines][kPanel], padded with zeros.
  size_t outputs, inputs, groups, lines;
  Format format;
  float* factors;  // [outputs rounded up to kPanel]. Only NVFP4 has these global scales.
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

// A row's attention mask lists the slots that it sees. Position p is slot p below `prefix`, and slot
// branch[p - prefix] from there.
struct RowMask {
  size_t position, prefix;
  const size_t* branch;
};

// A request's slots from `slot` up to the next run's lie side by side in one panel of keys.
struct KeyRun {
  size_t slot, panel_offset, lane;
};

// A task covers consecutive rows of one request, and the `group` query heads that share one KV head.
struct AttentionTask {
  Rows queries, outputs;     // [rows][group][head_dim]
  const RowMask* row_masks;  // [rows]
  size_t rows, group, head_dim;
  size_t slots;  // The count includes the last row's slot.
  const Pair *keys, *values;
  const KeyRun* runs;
  size_t run_count;
  const size_t* value_offsets;  // [slots]
  AttentionSettings settings;
};

struct Kernels {
  const char* name;

  // Turns kStripeInputs / 2 lines of a bfloat16 panel into one stripe of integers.
  void (*quantize)(const Pair* source, Format format, Pair* stripe);
  // Puts a row into the form that `multiply` reads beside weights of that format. `operand` holds `count`
  // floats, rounded up to kStripeInputs.
  void (*encode)(const float* row, size_t count, Format format, float* operand);
  // Computes the columns of operands @ matrix.T that one group holds, for at most kBlockRows rows.
  void (*multiply)(const Matrix& matrix, size_t group, Rows operands, size_t rows, Rows outputs);

  size_t (*attention_scratch_floats)(size_t queries, size_t head_dim, size_t slots);
  void (*attend)(const AttentionTask& task, float* scratch);

  void (*add_norm)(float* x, float* residual, const float* weight, size_t count, float eps);
  // These turn [2 * count] into [count], in place.
  void (*silu_gate)(float* x, size_t count);
  void (*gelu_gate)(float* x, size_t count);
  // Computes cap * tanh(x / cap), in place.
  void (*soft_cap)(float* x, size_t count, float cap);

  // The maximum ignores NaN.
  float (*maximum)(const float* values, size_t count);
  double (*sum_exp)(const float* values, size_t count, float shift);
  // Finds the first index from `begin` whose value exceeds `bar`, or `end`.
  size_t (*find_above)(const float* values, size_t begin, size_t end, float bar);
  // scores = logits / temperature, or -inf where that is NaN or below `floor`. It may work in place.
  void (*temper)(const float* logits, size_t count, float temperature, float floor, float* scores);
  // Gives each token's uniform draw, and a bound that its score plus its Gumbel noise cannot exceed.
  void (*draw)(std::uint64_t key, const float* scores, size_t count, float* uniforms, float* ceilings);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace specphase
