// What a cache evicts by if its caller names no policy.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "paging/lane.h"
#include "tightkv/options.h"

namespace tightkv::detail {

inline constexpr std::string_view kDefaultPolicy = "far_echo";

/// For tokens that came without their queries. As it tracks nothing, it is also the policy of an
/// engine that never evicts.
inline constexpr std::string_view kPolicyOfKeys = "keydiff";

inline constexpr int kDefaultSummaries = 32;

/// Summaries need a sample of queries, whose bytes only a cache that is sure to evict should pay.
Policy default_policy(const CacheOptions& options);

/// Whether the default policy lacks the queries of most tokens, and so goes by their keys.
bool mostly_unscored(std::span<const Layer> layers);

/// Spreads a lane's unscored tokens evenly among the others, in the order of `by_keys`.
void rank_unscored(const Lane& lane, std::span<const float> by_keys, std::span<float> scores);

std::int64_t count_unscored(const Lane& lane);

}  // namespace tightkv::detail
