// Each instruction set provides these kernels.
//
// This header holds plain data only: the linker could pick a wide unit's copy of an inline function for every
// caller.
#pragma once

#include "formats.h"

namespace specphase {

struct Rows {
  float* data;
  size_t stride;
};

// GELU is the tanh approximation.
enum class Activation { kIdentity, kSigmoid, kSilu, kGelu };

struct AttentionSettings {
  float scale;
  size_t window;   // 0 is off.
  float soft_cap;  // 0 is off.
  bool causal;
};

// A row's attention mask lists the slots that it sees. Position p is slot p below `prefix`, and slot
// branch[p - prefix] from there.
struct RowMask {
  size_t position, prefix;
  const size_t* branch;
  size_t ahead;  // `position` is the last that the row sees, and lies this far past its own.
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
  const float* sinks;           // [group], or null
  AttentionSettings settings;
};

struct RecurrentKernels;

struct Kernels {
  const char* name;

  // Quantises the first `groups` groups in kStripeInputs / 2 lines of a bfloat16 panel.
  void (*quantize)(const Pair* source, Format format, size_t groups, PlainStripe& plain);
  // Gives the weights of one output. `row` is [matrix.inputs].
  void (*decode)(const Matrix& matrix, size_t output, float* row);
  // Puts a row into the form that `multiply` reads beside such codes. `operand` holds `count` floats, rounded
  // up to kUnitInputs.
  void (*encode)(const float* row, size_t count, Codes codes, float* operand);
  // Computes the columns of operands @ matrix.T that kStreams panels hold, for at most kBlockRows rows.
  void (*multiply)(const Matrix& matrix, const size_t* panels, Rows operands, size_t rows, Rows outputs);

  size_t (*attention_scratch_floats)(size_t queries, size_t head_dim, size_t slots);
  void (*attend)(const AttentionTask& task, float* scratch);

  void (*add_norm)(float* x, float* residual, const float* weight, size_t count, float eps);
  void (*norm)(float* x, const float* weight, size_t count, float eps);
  // output = activation(gates) * values. It may take the place of either.
  void (*gate)(Activation activation, const float* gates, const float* values, size_t count, float* output);
  // Turns [gates | values] into their [count] products, in place. See `ClampedGate` in operations.py.
  void (*clamped_gate)(float* x, size_t count, float alpha, float limit);
  // Computes cap * tanh(x / cap), in place.
  void (*soft_cap)(float* x, size_t count, float cap);

  // The maximum ignores NaN.
  float (*maximum)(const float* values, size_t count);
  // Adds `shift` to the values, and gives the maximum of each kPanel of them.
  void (*shift_and_top)(float* values, size_t count, float shift, float* tops);
  double (*sum_exp)(const float* values, size_t count, float shift);
  // Finds the first index from `begin` whose value exceeds `bar`, or `end`.
  size_t (*find_above)(const float* values, size_t begin, size_t end, float bar);
  // scores = logits / temperature, or -inf where that is NaN or below `floor`. It may work in place.
  void (*temper)(const float* logits, size_t count, float temperature, float floor, float* scores);
  // Gives each token's uniform draw, and a bound that its score plus its Gumbel noise cannot exceed.
  void (*draw)(std::uint64_t key, const float* scores, size_t count, float* uniforms, float* ceilings);

  // This is the width of the integers that meet codes which fill their bytes. Smaller codes meet 8 bits.
  size_t operand_bits_beside_bytes;
  // Repeats the innermost step of a product, and counts its multiply-adds.
  size_t (*repeat_products)(size_t operand_bits, size_t rounds);

  const RecurrentKernels* recurrent;
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;
extern const RecurrentKernels kPortableRecurrent, kAvx2Recurrent, kAvx512Recurrent;

}  // namespace specphase
