// Which tokens stay, given their scores. No pages are involved.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tightkv/options.h"

namespace tightkv::detail {

/// The fewest evicted tokens for which a lane gets one more summary.
inline constexpr int kTokensPerSummary = 4;

/// One lane's tokens, oldest first.
struct ScoredLane {
  std::vector<std::int32_t> positions;
  std::span<const float> scores;
  /// 1 on entry for tokens that must stay, on return for all that do.
  std::vector<std::uint8_t> keep;
  int summaries = 0;  // That it holds.
  int reserved = 0;   // On return, its places that are for summaries.
};

/// How many tokens and summaries stay: a fraction of those held, or so many to a head.
struct Quota {
  double fraction = 1;
  std::optional<std::int64_t> per_head{};
  int summaries = 0;  // The most that a lane may have.

  /// For tokens.
  [[nodiscard]] std::int64_t places(std::span<const ScoredLane> lanes) const;
};

/// `layers` are consecutive parts of one array. Ties keep the newer token, and no lane is emptied.
void select_tokens(std::span<const std::span<ScoredLane>> layers, const Quota& quota, Share share);

std::string_view name_of(Share share);

}  // namespace tightkv::detail
