// Every constant that affects speed is here. None of them affects a result.
#pragma once

#include <cstddef>

namespace specphase::tuning {

// A register tile has at most `rows` rows, and as many panels as `accumulators` vectors can hold.
struct Tile {
  std::size_t rows, accumulators;
};
constexpr Tile kPortableTile{2, 8};
constexpr Tile kAvx2Tile{6, 12};
constexpr Tile kAvx512Tile{6, 24};

// A thread reads this many panels side by side, each a memory stream of its own. It is a power of two.
constexpr std::size_t kStreams = 4;
// Each stream of bfloat16 weights is prefetched this far, or one turn where streams take turns. Quantised
// weights are prefetched one stripe ahead.
constexpr std::size_t kPrefetchBytes = 1024;
// As for __builtin_prefetch, 3 fetches into every cache level and 2 skips the first.
constexpr int kPrefetchLocality = 3;
// A tile takes this many lines of a bfloat16 panel before the next one's turn. Long turns
// reload the accumulators less often, and prefetching keeps every stream busy meanwhile.
constexpr std::size_t kTurnLines = 256;
// A pass over a matrix takes this many rows. Their inputs should fit the last-level cache.
constexpr std::size_t kBlockRows = 192;

// This many queries (rows times grouped heads) share one pass over a head's keys and values.
constexpr std::size_t kAttentionQueries = 24;
// This many values stay in the first-level cache while every query takes them.
constexpr std::size_t kValueBlockKeys = 32;

// A task of a convolution takes this many channels.
constexpr std::size_t kConvolutionChannels = 256;
// The delta rule takes this many tokens of a prompt through one block of a state before the next block. Their
// keys, queries and values should fit the second-level cache.
constexpr std::size_t kDeltaTokens = 64;

// A row-wise task smaller than this is not worth handing to another thread.
constexpr std::size_t kTaskValues = 8192;
// A thread claims 1 / (kClaimDivisor * threads) of the tasks that are left.
constexpr std::size_t kClaimDivisor = 2;
// A waiting thread spins this often, then yields between looks, then sleeps if it is a worker.
constexpr int kSpins = 512;
constexpr int kAwakeMicroseconds = 2000;

}  // namespace specphase::tuning
