#pragma once

#include <cstddef>
#include <numeric>
#include <optional>

#include "tightkv/options.h"

namespace tightkv::detail {

/// Overrides the thread count of every Executor, on this thread and for as long as it lives.
class ThreadsForCall {
 public:
  explicit ThreadsForCall(std::optional<int> threads);
  ~ThreadsForCall();
  ThreadsForCall(const ThreadsForCall&) = delete;
  ThreadsForCall& operator=(const ThreadsForCall&) = delete;

 private:
  std::optional<int> outer_;
};

/// Runs tasks on the embedder's threads, or else OpenMP's, or else the library's own.
class Executor {
 public:
  Executor() = default;
  Executor(std::optional<int> threads, const ParallelFor& parallel_for)
      : threads_(threads), parallel_for_(parallel_for) {}

  [[nodiscard]] int threads() const;

  /// Into how many parts to cut each of `jobs` equal jobs, for every thread to get the same number.
  [[nodiscard]] std::size_t stripes(std::size_t jobs) const {
    const auto team = static_cast<std::size_t>(threads());
    return team / std::gcd(team, jobs);
  }

  /// Calls `task(i)` for every i below `count`, handing tasks in order to whichever thread is free.
  /// If any throw, the exception of the lowest i is rethrown here.
  template <class Task>
  void run(std::size_t count, const Task& task) const {
    dispatch(
        count, [](const void* closure, std::size_t i) { (*static_cast<const Task*>(closure))(i); },
        &task);
  }

  /// The same, but on the calling thread unless there is enough work to pay for waking others.
  template <class Task>
  void run_if(bool worth_threads, std::size_t count, const Task& task) const {
    if (worth_threads) return run(count, task);
    for (std::size_t i = 0; i < count; ++i) task(i);
  }

 private:
  using Call = void (*)(const void* closure, std::size_t index);

  void dispatch(std::size_t count, Call call, const void* closure) const;

  std::optional<int> threads_;
  ParallelFor parallel_for_;
};

}  // namespace tightkv::detail
