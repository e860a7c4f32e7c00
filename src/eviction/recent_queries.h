// The last few queries of a lane, kept in its kPolicyMemory, for policies that score with them.
#pragma once

#include <cstdint>
#include <span>

#include "eviction/policy.h"

namespace tightkv::detail {

/// Keeps the queries of the newest `window` tokens that had any, in the cache's dtype.
void remember_queries(const LayerRef& ref, const Queries& queries, int window);

/// Scorer::close_gap. The queries of removed tokens still count, from where the gap was.
void move_recent_queries(const LayerRef& ref, const PositionRange& gap);

/// Scorer::valid_memory, for a policy that remembers `window` tokens.
bool valid_recent_queries(const LaneFormat& format, const Lane& lane, int window);

/// Adds to `scores` the mean causal attention that the remembered queries give each token held.
/// Returns the position of the oldest of those queries.
std::int64_t add_mean_attention(const LayerRef& ref, const Lane& lane, std::span<float> scores);

}  // namespace tightkv::detail
