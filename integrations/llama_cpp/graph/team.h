#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <thread>

#include "common/thread_allowance.h"
#include "common/thread_pool.h"
#include "tightkv/options.h"

namespace tightkv::llama {

/// Runs tightkv's tasks on ggml's own threads while they compute a node. Saving and restoring come
/// between graphs, and use as many of the library's own.
class Team {
 public:
  [[nodiscard]] ParallelFor parallel_for() { return {&Team::run, this}; }

  /// How many threads computed the last node.
  [[nodiscard]] int size() const { return size_; }

  /// Every thread of a node calls this. The first does the `work`, and the others help it.
  template <class Work>
  void join(int thread, int threads, std::atomic<bool>& finished, std::exception_ptr& failure,
            const Work& work) noexcept {
    if (thread != 0) {
      return wait_until([&] {
        take_tasks();
        return finished.load();
      });
    }
    size_ = threads;
    in_node_ = true;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    in_node_ = false;
    finished = true;
  }

 private:
  static void run(void* context, std::size_t count, ParallelFor::Task task, void* argument) {
    Team& team = *static_cast<Team*>(context);
    team.task_ = task;
    team.argument_ = argument;
    team.unfinished_ = count;
    team.untaken_ = count;
    if (!team.in_node_) team.share_tasks();
    team.take_tasks();
    wait_until([&] { return team.unfinished_ == 0; });
  }

  void share_tasks() noexcept try {
    const int helpers = detail::thread_allowance(size_) - 1;
    const auto help = [](void* team) noexcept { static_cast<Team*>(team)->take_tasks(); };
    if (helpers > 0) detail::share_with_pool(helpers, help, this);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The caller does them all.
  }

  void take_tasks() {
    for (std::size_t left = untaken_; left != 0;) {
      if (!untaken_.compare_exchange_weak(left, left - 1)) continue;
      task_(argument_, left - 1);
      --unfinished_;
      left = untaken_;
    }
  }

  /// Most waits last microseconds. A longer one may be for a thread that has no core.
  template <class Condition>
  static void wait_until(const Condition& done) {
    constexpr int kSpinsBeforeYielding = 256;
    for (int spins = 0; !done();) {
      if (spins == kSpinsBeforeYielding) {
        std::this_thread::yield();
        continue;
      }
      ++spins;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

  int size_ = 1;
  bool in_node_ = false;
  ParallelFor::Task task_ = nullptr;
  void* argument_ = nullptr;
  std::atomic<std::size_t> untaken_{0};
  std::atomic<std::size_t> unfinished_{0};
};

}  // namespace tightkv::llama
