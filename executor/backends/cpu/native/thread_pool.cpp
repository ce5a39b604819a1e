#include "thread_pool.h"

#include <algorithm>
#include <chrono>

#include "require.h"
#include "tuning.h"

namespace specphase {
namespace {

template <class Condition>
bool spin_until(const Condition& condition) {
  for (int spin = 0; spin < tuning::kSpins; ++spin) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

}  // namespace

ThreadPool::ThreadPool(std::size_t threads) : threads_(threads) {
  require(threads > 0, "a pool needs a thread");
  crew_ = new Crew;
  try {
    for (std::size_t thread = 1; thread < threads; ++thread) {
      crew().workers.emplace_back([this, thread] {
        while (await_tasks()) take_tasks(thread);
      });
    }
  } catch (...) {
    close();
    delete &crew();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  close();
  delete &crew();
}

std::unique_lock<std::recursive_mutex> ThreadPool::lock() {
  // A child takes a new crew, with no workers. The parent's is leaked, since even destroying it would block.
  if (Crew* inherited = crew_; inherited->process != getpid()) {
    Crew* const own = new Crew;
    if (!crew_.compare_exchange_strong(inherited, own)) delete own;
  }
  return std::unique_lock(crew().caller);
}

void ThreadPool::close() {
  const auto held = lock();
  {
    const std::lock_guard guard(crew().sleep);
    closing_ = true;
  }
  crew().wake.notify_all();
  for (std::thread& worker : crew().workers) worker.join();
  crew().workers.clear();
}

void ThreadPool::run(const Stage& stage) {
  if (stage.tasks <= 1 || crew().workers.empty()) {
    for (std::size_t task = 0; task < stage.tasks; ++task) stage.call(stage.body, task, 0);
    return;
  }
  stage_ = stage;
  unfinished_.store(stage.tasks, std::memory_order_relaxed);
  // This store is sequentially consistent: either this thread sees a sleeper, or the sleeper sees the tasks.
  unclaimed_ = stage.tasks;
  if (sleepers_ > 0) {
    const std::lock_guard guard(crew().sleep);
    crew().wake.notify_all();
  }
  take_tasks(0);
  const auto done = [this] { return unfinished_ == 0; };
  if (spin_until(done)) return;
  while (!done()) std::this_thread::yield();
}

void ThreadPool::take_tasks(std::size_t thread) {
  // Long runs first keep a thread's memory streams unbroken; short ones last even out the finish.
  for (std::size_t left = unclaimed_; left > 0;) {
    const std::size_t count = std::max<std::size_t>(1, left / (tuning::kClaimDivisor * threads_));
    if (!unclaimed_.compare_exchange_weak(left, left - count)) continue;
    // Read only after the claim: the stage cannot change until these tasks are finished.
    const std::size_t first = stage_.tasks - left;
    for (std::size_t task = first; task < first + count; ++task) stage_.call(stage_.body, task, thread);
    unfinished_ -= count;
    left = unclaimed_;
  }
}

bool ThreadPool::await_tasks() {
  using Clock = std::chrono::steady_clock;
  const auto called = [this] { return unclaimed_ > 0 || closing_; };
  if (spin_until(called)) return !closing_;
  const auto bedtime = Clock::now() + std::chrono::microseconds(tuning::kAwakeMicroseconds);
  while (Clock::now() < bedtime) {
    std::this_thread::yield();
    if (called()) return !closing_;
  }
  std::unique_lock guard(crew().sleep);
  ++sleepers_;
  // This does not loop: a worker that wakes too late for one stage should stay up for the next.
  if (!called()) crew().wake.wait(guard);
  --sleepers_;
  return !closing_;
}

}  // namespace specphase
