#include "probe.h"

#include <atomic>

#include "require.h"
#include "tuning.h"

namespace specphase {

std::uint64_t read_memory(Context& context, const std::uint64_t* words, size_t count, size_t streams) {
  require(streams > 0, "reading needs a stream");
  constexpr size_t kLineWords = kCacheLine / sizeof *words;
  const auto held = context.pool.lock();
  const size_t part = count / context.pool.threads() / streams;
  std::atomic<std::uint64_t> total{0};
  context.pool.each(context.pool.threads(), [&](size_t task, size_t) {
    std::uint64_t sum = 0;
    for (size_t offset = 0; offset < part; offset += kLineWords) {
      for (size_t stream = 0; stream < streams; ++stream) {
        const std::uint64_t* word = words + (task * streams + stream) * part + offset;
        const auto ahead = reinterpret_cast<std::uintptr_t>(word) + tuning::kPrefetchBytes;
        __builtin_prefetch(reinterpret_cast<const void*>(ahead));
        sum += *word;
      }
    }
    total += sum;
  });
  return total;
}

}  // namespace specphase
