#pragma once

#include "tightkv/cactus.h"

namespace tightkv::detail {

inline bool holds_rows(const cactus::Layer& layer) {
  return layer.kv_heads != 0 || layer.head_dim != 0;
}

/// Checks the options, and gives the core a layer for each one that holds rows.
CacheOptions core_options(const cactus::Options& options);

}  // namespace tightkv::detail
