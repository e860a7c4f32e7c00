#pragma once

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

/// A prompt, and the names of its parts. Each step's names depend on all the steps before it.
class Prefix {
 public:
  /// `root` stands for the cache's identity and settings.
  Prefix(HashFunction hash, const Digest& root, const Steps& steps,
         std::span<const std::int64_t> tokens, std::string_view salt);

  [[nodiscard]] std::int64_t length() const { return std::ssize(tokens_); }

  /// Says what a part holds: the key before it, its place, its tokens and the salt. A digest of
  /// it is stored with the part, so that a hit never rests on the key alone.
  [[nodiscard]] std::vector<std::byte> label(const Part& part) const;

  [[nodiscard]] Digest key(const Part& part) const { return hash_(label(part)); }
  [[nodiscard]] Digest key_of(std::span<const std::byte> label) const { return hash_(label); }

 private:
  HashFunction hash_;
  std::vector<std::int64_t> tokens_;
  std::string salt_;
  std::vector<Digest> chain_;  // The root, then the key of each step's part without a window.
};

}  // namespace tightkv::detail
