// Reads memory as fast as the pool's threads can, for a benchmark to hold decoding against.
#pragma once

#include <cstdint>

#include "context.h"

namespace specphase {

// Fetches every cache line of `words`, `streams` at a time on each thread. Returns the sum of what it read.
std::uint64_t read_memory(Context& context, const std::uint64_t* words, size_t count, size_t streams);

}  // namespace specphase
