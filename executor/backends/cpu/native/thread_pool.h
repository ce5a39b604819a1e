// A pool is the calling thread and its workers.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include "memory.h"

namespace specphase {

// A stage ends when its tasks are done, not when every thread has arrived, so a worker that is asleep or
// has lost its core holds nobody up.
class ThreadPool {
 public:
  explicit ThreadPool(std::size_t threads);
  ~ThreadPool();

  // Joins the workers. Later stages run on their caller alone.
  void close();

  std::size_t threads() const { return threads_; }

  // The lock is held for a whole native call, since callers have released the GIL. A forward that waits for
  // other ranks' experts calls back in meanwhile, to run its own for them.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

  // Calls body(task, thread) for every task, and returns when all are done. `body` must not throw.
  template <class Body>
  void each(std::size_t tasks, const Body& body) {
    const auto call = [](const void* erased, std::size_t task, std::size_t thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    };
    run({call, &body, tasks});
  }

 private:
  struct Stage {
    void (*call)(const void* body, std::size_t task, std::size_t thread);
    const void* body;
    std::size_t tasks;
  };

  // A forked child has none of these threads, and its copies of the locks may be held or waited on for ever.
  struct Crew {
    const pid_t process = getpid();
    std::vector<std::thread> workers;
    std::recursive_mutex caller;
    std::mutex sleep;
    std::condition_variable wake;
  };

  Crew& crew() const { return *crew_; }
  void run(const Stage& stage);
  void take_tasks(std::size_t thread);
  bool await_tasks();

  const std::size_t threads_;
  std::atomic<Crew*> crew_{nullptr};
  std::atomic<std::size_t> sleepers_{0};
  std::atomic<bool> closing_{false};
  alignas(kCacheLine) std::atomic<std::size_t> unclaimed_{0};
  Stage stage_{};
  alignas(kCacheLine) std::atomic<std::size_t> unfinished_{0};
};

}  // namespace specphase
