#include "common/thread_allowance.h"

#include <algorithm>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "system/process.h"

namespace tightkv::detail {
namespace {

// A thread takes 8 MB for its stack, and glibc's malloc reserves up to 128 MB for it.
constexpr std::size_t kAddressSpacePerThread = std::size_t{256} << 20;

/// Starts up to `count` threads that are all alive at once, and says how many that were.
int start_on_trial(int count) {
  std::vector<std::thread> threads;
  std::mutex gate;
  try {
    const std::lock_guard closed(gate);
    while (std::ssize(threads) < count) {
      threads.emplace_back([&] { const std::lock_guard passing(gate); });
    }
  } catch (const std::exception&) {
    // The system has no more to give.
  }
  for (std::thread& thread : threads) thread.join();
  return static_cast<int>(threads.size());
}

int largest_team(int wanted) {
  if (const auto limit = system::address_space_limit()) {
    wanted = static_cast<int>(std::clamp<std::size_t>(*limit / kAddressSpacePerThread, 1, wanted));
  }
  const int helpers = start_on_trial(wanted - 1);
  return helpers == wanted - 1 ? wanted : 1 + helpers / 2;  // The host may need some too.
}

}  // namespace

int thread_allowance(int wanted) noexcept {
  thread_local int tried = 1;
  thread_local int allowed = 1;
  if (wanted > tried) {
    tried = wanted;
    allowed = std::max(allowed, largest_team(wanted));
  }
  return std::min(wanted, allowed);
}

}  // namespace tightkv::detail
