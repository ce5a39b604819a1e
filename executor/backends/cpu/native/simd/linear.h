// Multiplies rows by panels. Each output is one chain of multiply-adds over the inputs in order; a chain that
// is parked in memory between turns loses nothing, so no tiling changes a result.
#pragma once

#include "quantized.h"

namespace specphase {
namespace {

void encode_bf16(const float* row, size_t count, float* operand) {
  for (size_t i = 0; i < count; i += kLanes) store_operand(operand, i, load_up_to(row + i, count - i));
}

void encode(const float* row, size_t count, Format format, float* operand) {
  if (format == Format::kInt8) return encode_blocks<Format::kInt8>(row, count, operand);
  if (format == Format::kInt4) return encode_blocks<Format::kInt4>(row, count, operand);
  if (format == Format::kNvfp4) return encode_blocks<Format::kNvfp4>(row, count, operand);
  encode_bf16(row, count, operand);
}

// It is not inlined, so that the loop has every register to itself. `sums` is [kRows][kGroupOutputs].
template <size_t kRows, size_t kPanels>
__attribute__((noinline)) void multiply_tile(const Pair* const* panels, const Turn& turn, Rows operands,
                                             float* sums) {
  const float* rows[kRows];
  point_at_rows(operands, 0, rows);
  const Pair* streams[kPanels];
  Floats tile[kPanels][kRows][kPanelVectors];
  UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
    streams[panel] = panels[panel];
    UNROLLED for (size_t row = 0; row < kRows; ++row) {
      UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
        tile[panel][row][vector] = load(sums + row * kGroupOutputs + panel * kPanel + vector * kLanes);
      }
    }
  }
  const std::uintptr_t step = turn.prefetch_step;
  std::uintptr_t ahead = turn.prefetch_from;
  size_t line = turn.begin;
  const size_t end = turn.end;
  do {
    UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
      prefetch(streams[panel], ahead);
      multiply_line<kRows>(streams[panel], line, rows, tile[panel]);
    }
    ahead += step;
  } while (++line < end);
  UNROLLED for (size_t panel = 0; panel < kPanels; ++panel) {
    UNROLLED for (size_t row = 0; row < kRows; ++row) {
      UNROLLED for (size_t vector = 0; vector < kPanelVectors; ++vector) {
        store(sums + row * kGroupOutputs + panel * kPanel + vector * kLanes, tile[panel][row][vector]);
      }
    }
  }
}

// sums[rows][kGroupOutputs] = operands @ panels.T, prefetching `distance` bytes ahead in each panel.
template <Format kFormat>
void multiply_panels(const Pair* const (&panels)[kStreams], size_t lines, size_t turn_lines,
                     std::uintptr_t distance, Rows operands, size_t rows, float* sums) {
  __builtin_memset(sums, 0, rows * kGroupOutputs * sizeof(float));
  const Tiling tiling(rows);
  // The row tiles share out a turn's prefetches, so that memory is busy while every one of them computes.
  const size_t step = (kLineBytes + tiling.tiles - 1) / tiling.tiles;
  for (size_t begin = 0; begin < lines; begin += turn_lines) {
    Turn turn{begin, lesser(begin + turn_lines, lines), begin * kLineBytes + distance, step};
    tiling.each([&](size_t first, auto count) {
      constexpr size_t kRows = decltype(count)::value;
      constexpr size_t kPanels = fitting(kStreams, kRows * kPanelVectors);
      const Rows tile_operands{operands.data + first * operands.stride, operands.stride};
      for (size_t panel = 0; panel < kStreams; panel += kPanels) {
        float* const tile_sums = sums + first * kGroupOutputs + panel * kPanel;
        if constexpr (kFormat == Format::kBf16) {
          multiply_tile<kRows, kPanels>(panels + panel, turn, tile_operands, tile_sums);
        } else {
          multiply_stripes<kFormat, kRows, kPanels>(panels + panel, turn, tile_operands, tile_sums);
        }
      }
      turn.prefetch_from += (turn.end - turn.begin) * step;
    });
  }
}

template <Format kFormat>
void multiply_group(const Matrix& matrix, size_t group, Rows operands, size_t rows, Rows outputs) {
  const Pair* panels[kStreams];
  for (size_t stream = 0; stream < kStreams; ++stream) {
    panels[stream] = matrix.panels + (stream * matrix.groups + group) * matrix.lines * kPanel;
  }
  const size_t turn_lines = padded_to(tuning::kTurnLines, kFormat == Format::kBf16 ? 1 : Block<kFormat>::kStripeLines);
  const bool take_turns = rows * kPanelVectors * kStreams > kTile.accumulators;
  const size_t distance = take_turns ? lesser(turn_lines, matrix.lines) * kLineBytes : tuning::kPrefetchBytes;
  alignas(64) float sums[tuning::kBlockRows * kGroupOutputs];
  multiply_panels<kFormat>(panels, matrix.lines, turn_lines, distance, operands, rows, sums);

  for (size_t stream = 0; stream < kStreams; ++stream) {
    const size_t first = (stream * matrix.groups + group) * kPanel;
    for (size_t lane = 0; lane < kPanel && first + lane < matrix.outputs; lane += kLanes) {
      for (size_t row = 0; row < rows; ++row) {
        Floats sum = load(sums + row * kGroupOutputs + stream * kPanel + lane);
        if constexpr (kFormat == Format::kNvfp4) sum *= load(matrix.factors + first + lane);
        store_up_to(outputs.data + row * outputs.stride + first + lane, matrix.outputs - first - lane, sum);
      }
    }
  }
}

void multiply(const Matrix& matrix, size_t group, Rows operands, size_t rows, Rows outputs) {
  const auto kernel = matrix.format == Format::kInt8    ? multiply_group<Format::kInt8>
                      : matrix.format == Format::kInt4  ? multiply_group<Format::kInt4>
                      : matrix.format == Format::kNvfp4 ? multiply_group<Format::kNvfp4>
                                                        : multiply_group<Format::kBf16>;
  kernel(matrix, group, operands, rows, outputs);
}

}  // namespace
}  // namespace specphase
