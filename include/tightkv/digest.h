#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "tightkv/export.h"

namespace tightkv {

/// XXH3-128, which is fast enough to make a cache's `identity` from all of a model's weights.
TIGHTKV_API std::array<std::byte, 16> digest(std::span<const std::byte> bytes);

}  // namespace tightkv
