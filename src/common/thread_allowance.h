#pragma once

namespace tightkv::detail {

/// How many of `wanted` threads, the caller's included, the system has room for. OpenMP ends the
/// process if it cannot start one, so each calling thread tries its largest team once itself.
int thread_allowance(int wanted) noexcept;

}  // namespace tightkv::detail
