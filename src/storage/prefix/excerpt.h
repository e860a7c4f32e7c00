// A few tokens of a sequence as bytes, which can later go at the end of any other. It is for the
// caches of cache/splice.h, whose engine knows which tokens those are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cache/splice.h"
#include "storage/settings.h"

namespace tightkv::detail {

enum class ExcerptForm : std::uint8_t {
  kSealed,          // However recent the tokens are.
  kAsHeld,          // Recent ones stay exact.
  kWithStatistics,  // The same, with what the lanes have learnt from their queries.
};

class Excerpts {
 public:
  explicit Excerpts(const Cache& cache);

  /// A snapshot that has only the piece. Nothing if its keys have moved, or if it may have been
  /// rounded before it came.
  [[nodiscard]] std::optional<std::vector<std::byte>> write(const Piece& piece,
                                                            ExcerptForm form) const;

  /// A sequence that holds its last so many `tokens`, and no others. Throws SnapshotError.
  [[nodiscard]] Sequence read(std::span<const std::byte> bytes, std::int64_t tokens) const;

 private:
  const Cache& cache_;
  Settings settings_;
};

}  // namespace tightkv::detail
