// A call that throws leaves the cache as it was. Bad input throws std::invalid_argument, and an
// exhausted machine std::bad_alloc.
#pragma once

#include <stdexcept>

#include "tightkv/export.h"

namespace tightkv {

/// The call would take `Stats::bytes` above `CacheOptions::max_bytes`.
class TIGHTKV_API CacheFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tightkv
