#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "common/errors.h"

namespace tightkv::detail {

/// Waits only so long for work that nothing can interrupt, such as reading from a stalled mount.
class TimeLimit {
 public:
  /// `subject` is what a message says has not answered.
  TimeLimit(std::string subject, std::chrono::duration<double> timeout)
      : subject_(std::move(subject)), timeout_(timeout) {}

  /// Returns `work()`, or throws std::runtime_error and leaves it running. Until it then ends, all
  /// further work is refused at once, so that threads do not pile up.
  template <class Work>
  auto run(Work work) {
    using Result = decltype(work());
    if constexpr (std::is_void_v<Result>) {
      wait_for(std::move(work));
    } else {
      const auto result = std::make_shared<std::optional<Result>>();
      wait_for([result, work = std::move(work)] { result->emplace(work()); });
      return *std::move(*result);  // NOLINT(*-optional-access)
    }
  }

 private:
  /// Clang cannot link a std::future with MinGW's library, which keeps thread-locals in another
  /// way.
  struct Task {
    std::function<void()> work;
    std::mutex mutex;
    std::condition_variable changed;
    bool done = false;
    std::exception_ptr failure;

    void carry_out() {
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
      const std::lock_guard lock(mutex);
      done = true;
      changed.notify_one();
    }

    bool ends_within(std::chrono::duration<double> timeout) {
      std::unique_lock lock(mutex);
      return changed.wait_for(lock, timeout, [&] { return done; });
    }
  };

  void wait_for(std::function<void()> work) {
    if (stalled()) give_up();
    const auto task = std::make_shared<Task>();
    task->work = std::move(work);
    std::thread thread([task] { task->carry_out(); });
    if (!task->ends_within(timeout_)) {
      thread.detach();
      const std::lock_guard lock(mutex_);
      abandoned_ = task;
      give_up();
    }
    thread.join();
    if (task->failure) std::rethrow_exception(task->failure);
  }

  bool stalled() {
    const std::lock_guard lock(mutex_);
    return !abandoned_.expired();
  }

  [[noreturn]] void give_up() const {
    throw std::runtime_error(message(subject_, " has not answered within ", timeout_.count(),
                                     " s; check it, or raise timeout"));
  }

  std::string subject_;
  std::chrono::duration<double> timeout_;
  std::mutex mutex_;
  std::weak_ptr<void> abandoned_;  // Alive for as long as its thread is.
};

}  // namespace tightkv::detail
