#pragma once

#include <vector>

#include "lanes/layer_ref.h"
#include "tightkv/options.h"

namespace tightkv::detail {

inline constexpr int kMaxLayers = 1 << 12;
inline constexpr int kMaxHeads = 1 << 12;
inline constexpr int kMaxThreads = 1 << 10;

/// Refuses bad options, and fills in each layer's defaults.
CacheOptions resolve(CacheOptions options);

/// From options that have been resolved.
std::vector<LayerConfig> layer_configs(const CacheOptions& options);

}  // namespace tightkv::detail
