// For what must not be guessed from its digest, or made to collide with another. It is written out
// because the library links nothing, and no system has a header that holds all of one.
#pragma once

#include <array>
#include <cstddef>
#include <span>

namespace tightkv::detail {

std::array<std::byte, 32> sha256(std::span<const std::byte> bytes);

}  // namespace tightkv::detail
