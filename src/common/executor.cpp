#include "common/executor.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>

#include "common/thread_allowance.h"
#include "common/thread_pool.h"
#include "system/process.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace tightkv::detail {
namespace {

/// Tasks that any number of workers drain together.
struct TaskQueue {
  std::size_t count;
  void (*call)(const void*, std::size_t);
  const void* closure;
  std::atomic<std::size_t> next{0};
  std::mutex failure_mutex{};
  std::size_t failed_task = std::numeric_limits<std::size_t>::max();
  std::exception_ptr failure{};

  void drain() noexcept {
    for (std::size_t task = next++; task < count; task = next++) {
      try {
        call(closure, task);
      } catch (...) {
        next = count;
        const std::lock_guard lock(failure_mutex);
        if (task < failed_task) {
          failed_task = task;
          failure = std::current_exception();
        }
      }
    }
  }
};

void drain_on_own_threads(TaskQueue& queue, int team) {
#ifdef _OPENMP
  // If the parent of a fork had used OpenMP, it would wait here for threads that are gone.
  if (!system::loaded_after_fork()) {
    // Always the whole team, even for fewer tasks: a team that changes size restarts its threads.
#pragma omp parallel num_threads(team)
    queue.drain();
    return;
  }
#endif
  if (team == 1) return queue.drain();
  share_with_pool(
      static_cast<int>(std::min<std::size_t>(queue.count, team)) - 1,
      [](void* shared) noexcept { static_cast<TaskQueue*>(shared)->drain(); }, &queue);
}

thread_local std::optional<int> threads_for_call;

}  // namespace

ThreadsForCall::ThreadsForCall(std::optional<int> threads)
    : outer_(std::exchange(threads_for_call, threads)) {}

ThreadsForCall::~ThreadsForCall() { threads_for_call = outer_; }

int Executor::threads() const {
  const std::optional<int> asked = threads_for_call ? threads_for_call : threads_;
  if (parallel_for_.run == nullptr) {
    if (system::forked()) return 1;
#ifdef _OPENMP
    return asked.value_or(omp_get_max_threads());
#endif
  }
  static const int cores = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  return asked.value_or(cores);
}

void Executor::dispatch(std::size_t count, Call call, const void* closure) const {
  TaskQueue queue{count, call, closure};
  const int team = threads();
  if (count <= 1 || team == 1) {
    queue.drain();
  } else if (parallel_for_.run != nullptr) {
    parallel_for_.run(
        parallel_for_.context, std::min<std::size_t>(count, team),
        [](void* shared, std::size_t /*worker*/) { static_cast<TaskQueue*>(shared)->drain(); },
        &queue);
  } else {
    drain_on_own_threads(queue, thread_allowance(team));
  }
  if (queue.failure) std::rethrow_exception(queue.failure);
}

}  // namespace tightkv::detail
