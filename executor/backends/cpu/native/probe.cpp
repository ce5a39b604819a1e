#include "probe.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "require.h"

namespace specphase {
namespace {

constexpr size_t kTaskBytes = 256 << 10;
constexpr size_t kTaskRounds = 20'000;

// Runs `work`, which returns how much it did, and gives that much for each second.
template <class Work>
double rate_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  const double amount = work();
  return amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// As in a matrix, the streams lie far apart, and each runs on from one task into the next.
template <size_t kStreams>
double read_streams(Context& context, const char* memory, size_t tasks, size_t prefetch_bytes) {
  constexpr size_t kPart = kTaskBytes / kStreams;
  return rate_of([&] {
    context.pool.each(tasks, [&](size_t task, size_t) {
      for (size_t offset = task * kPart; offset < (task + 1) * kPart; offset += kCacheLine) {
        for (size_t stream = 0; stream < kStreams; ++stream) {
          const char* const line = memory + stream * tasks * kPart + offset;
          __builtin_prefetch(line + prefetch_bytes);
          *static_cast<const volatile char*>(line);
        }
      }
    });
    return tasks * kTaskBytes;
  });
}

}  // namespace

double read_bandwidth(Context& context, size_t bytes) {
  require(bytes >= kTaskBytes, "the probe needs more memory");
  const auto held = context.pool.lock();
  const Mapping mapping(bytes);
  char* const memory = static_cast<char*>(mapping.data());
  const size_t tasks = bytes / kTaskBytes;
  // Pages that were never written would all be one page of zeros.
  context.pool.each(tasks,
                    [&](size_t task, size_t) { std::memset(memory + task * kTaskBytes, 1, kTaskBytes); });
  double best = 0;
  for (const size_t ahead : {512, 1024, 2048, 4096}) {
    for (const auto read : {read_streams<1>, read_streams<2>, read_streams<4>, read_streams<8>}) {
      best = std::max(best, read(context, memory, tasks, ahead));
    }
  }
  return best;
}

double peak_arithmetic(Context& context, size_t operand_bits) {
  const auto held = context.pool.lock();
  double best = 0;
  for (int pass = 0; pass < 8; ++pass) {
    best = std::max(best, rate_of([&] {
                      std::atomic<size_t> total{0};
                      context.pool.each(64 * context.pool.threads(), [&](size_t, size_t) {
                        total += context.kernels.repeat_products(operand_bits, kTaskRounds);
                      });
                      return total.load();
                    }));
  }
  return best;
}

}  // namespace specphase
