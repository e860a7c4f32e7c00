// Which tokens stay, given their scores. No pages are involved.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tightkv/options.h"

namespace tightkv::detail {

/// One lane's tokens, oldest first.
struct ScoredLane {
  std::vector<std::int32_t> positions;
  std::span<const float> scores;
  std::vector<std::uint8_t>
      keep;  // 1 on entry for tokens that must stay, on return for all that do.
};

/// How many tokens stay: a fraction of those held, or so many to a head.
struct Quota {
  double fraction = 1;
  std::optional<std::int64_t> per_head{};

  [[nodiscard]] std::int64_t places(std::span<const ScoredLane> lanes) const;
};

/// `layers` are consecutive parts of one array. Ties keep the newer token, and no lane is emptied.
void select_tokens(std::span<const std::span<ScoredLane>> layers, const Quota& quota, Share share);

std::string_view name_of(Share share);

}  // namespace tightkv::detail
