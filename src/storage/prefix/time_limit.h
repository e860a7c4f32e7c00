#pragma once

#include <chrono>
#include <future>
#include <mutex>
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
    if (stalled()) give_up();
    // If no thread starts, the task must outlive its future: breaking a promise takes memory.
    const auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
    auto result = task->get_future();
    std::thread thread([task] { (*task)(); });
    if (result.wait_for(timeout_) != std::future_status::ready) {
      thread.detach();
      const std::lock_guard lock(mutex_);
      abandoned_ = task;
      give_up();
    }
    thread.join();
    return result.get();
  }

 private:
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
