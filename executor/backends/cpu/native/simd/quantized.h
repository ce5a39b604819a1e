// Multiplies rows by stripes of quantised weights. A block's dot product is an exact integer, except in FP8,
// and each output is one chain of multiply-adds over its blocks in order.
#pragma once

#include "operands.h"
#include "unpacking.h"

namespace specphase {
namespace {

// A tile works on one block of each of its rows and panels at a time.
template <size_t kRows, size_t kPanels>
struct Block {
  const Pair* units[kPanels];
  const float* rows[kRows];
  const GroupScales* scales;  // Each panel's lie kMostGroups further on.
  float* sums;                // [kRows][kGroupOutputs]
  std::uintptr_t ahead, prefetch_step;
};

// Adds dots[panel][row][vector], times the weights' scales, to the sums. `negated_sum` is the word of each
// row that meets the minima, if there are any.
template <bool kHasMinima, size_t kRows, size_t kPanels>
ALWAYS_INLINE void add_scaled(const Block<kRows, kPanels>& block,
                              const Floats (&dots)[kPanels][kRows][kPanelVectors], size_t negated_sum = 0) {
  UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
    const GroupScales& group = block.scales[panel * kMostGroups];
    UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
      const Floats scales = load(group.scales + vector * kLanes), minima = load(group.minima + vector * kLanes);
      UNROLLED for (size_t row = 0; row < kRows; ++row) {
        float* const place = block.sums + row * kGroupOutputs + panel * kPanel + vector * kLanes;
        Floats sum = load(place);
        if (kHasMinima) sum = multiply_add((Floats)splat_word(block.rows[row] + negated_sum), minima, sum);
        store(place, multiply_add(dots[panel][row][vector], scales, sum));
      }
    }
  }
}

// Adds the block that begins at the units' word kFirstWord.
template <Codes kCodes, size_t kFirstWord, size_t kRows, size_t kPanels>
ALWAYS_INLINE void multiply_integers(Block<kRows, kPanels>& block) {
  using Row = Operand<kCodes>;
  constexpr size_t kParts = Row::kBits / 8, kStart = kFirstWord ? Row::kWords : 0;
  Pairs dots[kPanels][kRows][kPanelVectors] = {};
  UNROLLED for (size_t row = 0; row < kRows; ++row) {
    if (Row::kTraits.bias == 0) continue;
    UNROLLED for (size_t dot = 0; dot < kPanels * kPanelVectors; ++dot) {
      dots[dot / kPanelVectors][row][dot % kPanelVectors] = splat_word(block.rows[row] + kStart + Row::kStart);
    }
  }
  UNROLLED for (size_t word = 0; word < Row::kTraits.block / 4; ++word) {
    // The unit's words share out one prefetch for each of its lines.
    constexpr size_t kLines = Row::kTraits.bits;
    if ((kFirstWord + word) * kLines % kUnitWords < kLines) prefetch_each(block.units, block.ahead, block.prefetch_step);
    UNROLLED for (size_t part = 0; part < kParts; ++part) {
      UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
        // This is as in widening.h, but one vector per line leaves enough registers for the inputs.
        if (kPanelVectors > 1 || panel == 0) asm volatile("" ::: "memory");
        Pairs weights[kPanelVectors];
        UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
          const Pairs bytes = levels_of<kCodes>(block.units[panel] + vector * kLanes, kFirstWord + word);
          weights[vector] = kParts == 1 ? bytes : part == 0 ? bytes & 0x00FF00FFu : (Pairs)((Shorts)bytes >> 8);
        }
        UNROLLED for (size_t row = 0; row < kRows; ++row) {
          const Pairs inputs = splat_word(block.rows[row] + kStart + word * kParts + part);
          UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
            Pairs& dot = dots[panel][row][vector];
            dot = add_products<Row::kBits>(weights[vector], inputs, dot);
          }
        }
      }
    }
  }
  asm volatile("" ::: "memory");
  Floats scaled[kPanels][kRows][kPanelVectors];
  UNROLLED for (size_t row = 0; row < kRows; ++row) {
    const Floats scale = (Floats)splat_word(block.rows[row] + kStart + Row::kScale);
    UNROLLED for (size_t dot = 0; dot < kPanels * kPanelVectors; ++dot) {
      const size_t panel = dot / kPanelVectors, vector = dot % kPanelVectors;
      const Ints total = (Ints)total_of_products<Row::kBits>(dots[panel][row][vector]);
      scaled[panel][row][vector] = __builtin_convertvector(total, Floats) * scale;
      hide(scaled[panel][row][vector]);  // This frees the registers of this step before the next needs them.
    }
  }
  add_scaled<Row::kTraits.has_minima>(block, scaled, kStart + Row::kNegatedSum);
}

template <size_t kRows, size_t kPanels>
ALWAYS_INLINE void multiply_fp8(Block<kRows, kPanels>& block) {
  Floats dots[kPanels][kRows][kPanelVectors] = {};
  for (size_t first = 0; first < kUnitInputs; first += 4) {
    prefetch_each(block.units, block.ahead, block.prefetch_step);
    UNROLLED for (size_t input = 0; input < 4; ++input) {
      UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
        asm volatile("" ::: "memory");
        Floats weights[kPanelVectors];
        UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
          weights[vector] = fp8_input(block.units[panel] + first / 4 * kPanel, input, vector * kLanes);
        }
        UNROLLED for (size_t row = 0; row < kRows; ++row) {
          const Floats value = splat(block.rows[row][first + input]);
          UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
            dots[panel][row][vector] = multiply_add(weights[vector], value, dots[panel][row][vector]);
          }
        }
      }
    }
  }
  add_scaled<false>(block, dots);
}

// The panels of a group are all at this place in their stripes.
struct Stripe {
  size_t first_unit, units;  // The first is counted from the start of the row.
  size_t group_shift;        // A group has 2^group_shift inputs.
  std::uintptr_t prefetch_from, prefetch_step;
};

// The registers hold a block's dot products, so the sums stay in the first-level cache.
template <Codes kCodes, size_t kRows, size_t kPanels>
__attribute__((noinline)) void multiply_stripe(const Pair* const* codes, const GroupScales* scales,
                                               const Stripe& stripe, Rows operands, float* sums) {
  constexpr CodeTraits kTraits = traits_of(kCodes);
  constexpr size_t kUnitOperandWords = kUnitInputs / kTraits.block * Operand<kCodes>::kWords;
  Block<kRows, kPanels> block{{}, {}, scales, sums, stripe.prefetch_from, stripe.prefetch_step};
  point_at_rows(operands, stripe.first_unit * kUnitOperandWords, block.rows);
  UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) block.units[panel] = codes[panel];
  const size_t end = stripe.units * kUnitInputs, group_shift = stripe.group_shift;
  for (size_t input = 0; input < end; input += kUnitInputs) {
    block.scales = scales + (input >> group_shift);
    if constexpr (kCodes == Codes::kFp8) {
      multiply_fp8(block);
    } else {
      multiply_integers<kCodes, 0>(block);
    }
    if constexpr (kTraits.block < kUnitInputs) {
      block.scales = scales + ((input + kTraits.block) >> group_shift);
      multiply_integers<kCodes, kUnitWords / 2>(block);
    }
    UNROLLED for (size_t row = 0; row < kRows; ++row) block.rows[row] += kUnitOperandWords;
    UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) block.units[panel] += kTraits.bits * kPanel;
    block.ahead -= kTraits.bits * kLineBytes;
  }
}

// Levels are summed less their bias, so a minimum must lose as much.
template <Codes kCodes>
void move_bias_to_minima(GroupScales* groups, size_t count) {
  for (GroupScales* group = groups; group < groups + count; ++group) {
    UNROLLED for (size_t lane = 0; lane < kPanel; lane += kLanes) {
      store(group->minima + lane, load(group->minima + lane) - load(group->scales + lane) * float{traits_of(kCodes).bias});
    }
  }
}

// sums[rows][kGroupOutputs] = operands @ panels.T. A stripe's scales are widened once for all rows.
template <Codes kCodes>
void multiply_stripes(const Matrix& matrix, const Pair* const (&panels)[kStreams], Rows operands, size_t rows,
                      float* sums) {
  __builtin_memset(sums, 0, rows * kGroupOutputs * sizeof(float));
  const Format format = matrix.format;
  const Tiling tiling(rows);
  const StripeShape whole = stripe_shape(format, kStripeInputs);
  const std::uintptr_t distance = whole.lines * kLineBytes, step = divide_up(kLineBytes, tiling.tiles);
  alignas(64) GroupScales scales[kStreams][kMostGroups];
  for (size_t input = 0, line = 0; input < matrix.inputs; input += kStripeInputs, line += whole.lines) {
    const size_t left = matrix.inputs - input;
    const StripeShape shape = left >= kStripeInputs ? whole : stripe_shape(format, left);
    const Pair* codes[kStreams];
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const Pair* const start = panels[stream] + line * kPanel;
      for (size_t i = 0; i < shape.scale_lines; ++i) prefetch(start + i * kPanel, distance);
      widen_scales(start, format.scales, shape.groups, scales[stream]);
      if constexpr (traits_of(kCodes).has_minima && traits_of(kCodes).bias > 0) {
        move_bias_to_minima<kCodes>(scales[stream], shape.groups);
      }
      codes[stream] = start + shape.scale_lines * kPanel;
    }
    // The row tiles share out the prefetches, so that memory is busy while every one of them computes.
    Stripe stripe{input / kUnitInputs, shape.units, static_cast<size_t>(__builtin_ctzll(format.group)), distance, step};
    tiling.each([&](size_t first, auto count) {
      constexpr size_t kRows = decltype(count)::value, kPanels = fitting(kStreams, kRows * kPanelVectors);
      const Rows tile_operands{operands.data + first * operands.stride, operands.stride};
      for (size_t panel = 0; panel < kStreams; panel += kPanels) {
        multiply_stripe<kCodes, kRows, kPanels>(codes + panel, scales[panel], stripe, tile_operands,
                                                sums + first * kGroupOutputs + panel * kPanel);
      }
      stripe.prefetch_from += (shape.lines - shape.scale_lines) * step;
    });
  }
}

}  // namespace
}  // namespace specphase
