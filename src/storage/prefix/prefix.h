#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "storage/hash.h"
#include "storage/prefix/part.h"

namespace tightkv::detail {

using HashFunction = Digest (*)(std::span<const std::byte>);

/// Every name starts from a hash of the cache's settings. Steps are stored under one that leaves
/// out the policy and the budget. Whole sequences, and the steps of older stores, have them in.
enum Root : std::uint8_t { kShared, kOwn };
using Roots = std::array<Digest, 2>;

/// A prompt, and the names of its parts. Each step's names depend on all the steps before it.
class Prefix {
 public:
  Prefix(HashFunction hash, const Roots& roots, const Steps& steps,
         std::span<const std::int64_t> tokens, std::string_view salt);

  [[nodiscard]] std::int64_t length() const { return std::ssize(tokens_); }

  /// Says what a part holds: the key before it, its place, its tokens and the salt. A digest of
  /// it is stored with the part, so that a hit never rests on the key alone.
  [[nodiscard]] std::vector<std::byte> label(const Part& part, Root root = kShared) const;

  [[nodiscard]] Digest key(const Part& part, Root root = kShared) const {
    return hash_(label(part, root));
  }
  [[nodiscard]] Digest key_of(std::span<const std::byte> label) const { return hash_(label); }

 private:
  HashFunction hash_;
  std::vector<std::int64_t> tokens_;
  std::string salt_;
  // For each root: itself, then the key of each step's part without a window.
  std::array<std::vector<Digest>, 2> chains_;
};

}  // namespace tightkv::detail
