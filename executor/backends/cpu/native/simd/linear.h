// Multiplies rows by panels. Each output is one chain of multiply-adds over the inputs in order; a chain that
// is parked in memory between turns loses nothing, so no tiling changes a result.
#pragma once

#include "quantized.h"

namespace specphase {
namespace {

void encode(const float* row, size_t count, Codes codes, float* operand) {
  with_codes(codes, [&](auto kind) {
    constexpr Codes kCodes = decltype(kind)::value;
    if constexpr (kCodes == Codes::kBf16) {
      encode_bf16(row, count, operand);
    } else if constexpr (kCodes == Codes::kFp8) {
      encode_beside_fp8(row, count, operand);
    } else {
      encode_blocks<kCodes>(row, count, operand);
    }
  });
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
        multiply_tile<kRows, kPanels>(panels + panel, turn, tile_operands, sums + first * kGroupOutputs + panel * kPanel);
      }
      turn.prefetch_from += (turn.end - turn.begin) * step;
    });
  }
}

void multiply(const Matrix& matrix, const size_t* numbers, Rows operands, size_t rows, Rows outputs) {
  const Pair* panels[kStreams];
  for (size_t stream = 0; stream < kStreams; ++stream) {
    panels[stream] = matrix.panels + numbers[stream] * matrix.lines * kPanel;
  }
  alignas(64) float sums[tuning::kBlockRows * kGroupOutputs];
  with_codes(matrix.format.codes, [&](auto kind) {
    constexpr Codes kCodes = decltype(kind)::value;
    if constexpr (kCodes == Codes::kBf16) {
      const bool take_turns = rows * kPanelVectors * kStreams > kTile.accumulators;
      const size_t turn_bytes = lesser(tuning::kTurnLines, matrix.lines) * kLineBytes;
      multiply_panels(panels, matrix.lines, tuning::kTurnLines, take_turns ? turn_bytes : tuning::kPrefetchBytes, operands,
                      rows, sums);
    } else {
      multiply_stripes<kCodes>(matrix, panels, operands, rows, sums);
    }
  });

  for (size_t stream = 0; stream < kStreams; ++stream) {
    const size_t first = numbers[stream] * kPanel;
    for (size_t lane = 0; lane < kPanel && first + lane < matrix.outputs; lane += kLanes) {
      for (size_t row = 0; row < rows; ++row) {
        const Floats sum = load(sums + row * kGroupOutputs + stream * kPanel + lane) * matrix.factor;
        store_up_to(outputs.data + row * outputs.stride + first + lane, matrix.outputs - first - lane, sum);
      }
    }
  }
}

}  // namespace
}  // namespace specphase
