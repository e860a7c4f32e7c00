// `digest` is XXH3-128 with no seed, in canonical byte order. It catches accidents, not forgeries.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "tightkv/digest.h"

namespace tightkv::detail {

using Digest = std::array<std::byte, 16>;

std::string to_hex(const Digest& hash);

}  // namespace tightkv::detail
