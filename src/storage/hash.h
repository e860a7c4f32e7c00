// `digest` is XXH3-128 with no seed, in canonical byte order. It catches accidents, not forgeries.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "tightkv/digest.h"

namespace tightkv::detail {

using Digest = std::array<std::byte, 16>;

struct DigestHash {
  std::size_t operator()(const Digest& digest) const noexcept {
    std::size_t hash = 0;
    std::memcpy(&hash, digest.data(), sizeof(hash));
    return hash;
  }
};

/// Of the values' bytes, one after another.
template <class... Values>
Digest digest_of(const Values&... values) {
  static_assert((std::has_unique_object_representations_v<Values> && ...));
  std::array<std::byte, (sizeof(Values) + ...)> bytes;
  std::byte* next = bytes.data();
  ((std::memcpy(next, &values, sizeof(Values)), next += sizeof(Values)), ...);
  return digest(bytes);
}

inline Digest digest_of_text(std::string_view text) {
  return digest(std::as_bytes(std::span(text.data(), text.size())));
}

std::string to_hex(const Digest& hash);

}  // namespace tightkv::detail
