#include "common/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "system/process.h"

namespace tightkv::detail {
namespace {

// Waking a sleeper takes about as long as a decode step's whole share, so waiters spin first.
constexpr std::chrono::microseconds kSpin(200);

template <class Condition>
void spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

/// Work that is open to helpers. It lives on its caller's stack.
struct Offer {
  void (*work)(void*) noexcept;
  void* argument;
  int places;
  std::atomic<int> working{0};
};

class ThreadPool {
 public:
  void share(Offer& offer) {
    std::unique_lock lock(mutex_);
    grow_to(offer.places);
    offers_.push_back(&offer);
    any_offer_ = true;
    lock.unlock();
    offered_.notify_all();

    offer.work(offer.argument);

    lock.lock();
    withdraw(offer);
    lock.unlock();
    const auto finished = [&] { return offer.working == 0; };
    spin_until(finished);
    lock.lock();
    finished_.wait(lock, finished);
  }

  /// Later callers work alone.
  void stop() {
    std::unique_lock lock(mutex_);
    stopped_ = true;
    lock.unlock();
    offered_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  void grow_to(int count) {
    try {
      while (!stopped_ && std::ssize(threads_) < count) threads_.emplace_back([this] { serve(); });
    } catch (const std::exception&) {
      // The system has no more threads to give. Fewer do the same work.
    }
  }

  void withdraw(Offer& offer) {
    std::erase(offers_, &offer);
    any_offer_ = !offers_.empty();
  }

  void serve() {
    while (true) {
      spin_until([&] { return any_offer_.load(); });
      std::unique_lock lock(mutex_);
      offered_.wait(lock, [&] { return stopped_ || any_offer_; });
      if (stopped_) return;
      Offer& offer = *offers_.front();
      ++offer.working;
      if (--offer.places == 0) withdraw(offer);
      lock.unlock();
      offer.work(offer.argument);
      lock.lock();
      --offer.working;
      finished_.notify_all();
    }
  }

  std::mutex mutex_;  // Guards every change below, and to the offers.
  std::condition_variable offered_;
  std::condition_variable finished_;
  std::vector<Offer*> offers_;
  std::atomic<bool> any_offer_{false};
  std::vector<std::thread> threads_;
  bool stopped_ = false;
};

/// Ends the threads before the library is unloaded. The pool itself stays, for any call from a
/// later destructor.
struct PoolOwner {
  ThreadPool* pool = new ThreadPool;

  ~PoolOwner() {
    if (!system::forked()) pool->stop();
  }
};

}  // namespace

void share_with_pool(int helpers, void (*work)(void*) noexcept, void* argument) {
  static const PoolOwner owner;
  Offer offer{work, argument, helpers};
  owner.pool->share(offer);
}

}  // namespace tightkv::detail
