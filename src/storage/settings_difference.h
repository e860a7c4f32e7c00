#pragma once

#include <string>

#include "storage/json.h"

namespace tightkv::detail {

/// Says where each of a snapshot's settings first differs from the cache's own, or nothing. Both
/// are objects with every setting.
std::string settings_difference(const Json& saved, const Json& own);

}  // namespace tightkv::detail
