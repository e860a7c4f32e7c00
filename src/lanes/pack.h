#pragma once

#include <cstdint>
#include <span>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Keeps the tokens whose flag is set, packed into as few pages as is worthwhile. The whole lane
/// must be under edit. Different lanes may be packed at once.
void keep_tokens(const LayerRef& ref, Lane& lane, std::span<const std::uint8_t> keep);

}  // namespace tightkv::detail
