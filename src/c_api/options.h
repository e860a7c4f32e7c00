#pragma once

#include "tightkv/c_api.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

CacheOptions cache_options_of(const tkv_cache_options* options);

/// Null gives the defaults.
AttendOptions attend_options_of(const tkv_attend_options* options);

}  // namespace tightkv::detail
