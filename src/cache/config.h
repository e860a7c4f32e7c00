#pragma once

#include <string_view>
#include <vector>

#include "common/limits.h"
#include "lanes/layer_ref.h"
#include "tightkv/options.h"

namespace tightkv::detail {

/// Refuses bad options, and fills in each layer's defaults.
CacheOptions resolve(CacheOptions options);

/// `where` is such as " of layer 3".
void check_rope(const Rope& rope, int head_dim, std::string_view where);

/// From options that have been resolved.
std::vector<LayerConfig> layer_configs(const CacheOptions& options);

}  // namespace tightkv::detail
