// The one place that chooses tokens and frees the rest.
#pragma once

#include <cstdint>
#include <span>

#include "eviction/policy.h"
#include "eviction/select.h"
#include "paging/transaction.h"

namespace tightkv::detail {

struct ScoredLayer {
  LayerRef ref;
  const LayerScores* scores;
};

/// Sinks, recent tokens and `protected_positions` (ascending) count toward the quota, and stay.
void evict_layers(Transaction& transaction, std::span<const ScoredLayer> layers, const Quota& quota,
                  Share share, std::span<const std::int64_t> protected_positions);

/// Keeps only `positions`, in any order, in one head. Refuses one that is not held.
void retain_positions(Transaction& transaction, const LayerRef& ref, int head,
                      std::span<const std::int64_t> positions);

}  // namespace tightkv::detail
