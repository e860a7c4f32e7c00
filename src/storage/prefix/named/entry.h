// An entry of a store for an engine that names its own tokens. See docs/snapshot-format.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "storage/hash.h"

namespace tightkv::detail {

using Bytes = std::vector<std::byte>;

/// Stands for a token and all that it was computed from. Zeros stand for no token.
using Name = Digest;

/// Part of the format.
enum class EntryKind : std::uint8_t {
  kSealed = 0,  // A step, compressed wherever its format allows.
  kRecent = 1,  // A step whose tokens were still exact.
  kRecord = 2,  // Anything else, under one name.
};

Digest key_of(EntryKind kind, const Name& name);

/// One that is yet to be written.
struct NewEntry {
  EntryKind kind = EntryKind::kSealed;
  std::vector<Name> names;
  std::vector<Bytes> blobs;  // The engine's own.
  std::string about;         // For people: the model and the format.
  bool lasting = true;       // If not, it is erased once its tokens are no longer recent.

  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] Bytes serialized() const;
};

/// One that has been read and verified.
class NamedEntry {
 public:
  /// Throws SnapshotError.
  NamedEntry(Bytes bytes, EntryKind kind);
  NamedEntry(const NamedEntry&) = delete;
  NamedEntry& operator=(const NamedEntry&) = delete;

  std::vector<Name> names;
  std::vector<std::span<const std::byte>> blobs;
  bool lasting = true;

 private:
  Bytes bytes_;
};

/// How many names the two have in common at their starts.
std::size_t shared_names(std::span<const Name> a, std::span<const Name> b);

}  // namespace tightkv::detail
