// All that the rest of the library takes for granted about a lane, checked for one that was loaded.
// Each function returns what is wrong, or nothing.
#pragma once

#include <string_view>

#include "eviction/policy.h"
#include "storage/tables.h"

namespace tightkv::detail {

std::string_view fault_in(const LayerConfig& config, const LayerHeader& layer);

/// `previous` is the lane's page before this one, if any.
std::string_view fault_in(const LayerConfig& config, const Layer& layer, const PageRow& page,
                          const Page* previous);

/// For a lane whose rows have passed, once its blocks have been read.
std::string_view fault_in(const LayerConfig& config, const ActivePolicy& policy,
                          const LayerHeader& layer, const Lane& lane);

}  // namespace tightkv::detail
