// No exception crosses the C interface: every entry runs its body through `guard`.
#pragma once

#include "tightkv/c_api.h"

namespace tightkv::detail {

/// Records the exception being handled for `tkv_last_error`, and returns its status.
tkv_status report_current_exception() noexcept;

template <class Body>
tkv_status guard(const Body& body) noexcept {
  try {
    body();
    return TKV_OK;
  } catch (...) {
    return report_current_exception();
  }
}

}  // namespace tightkv::detail
