// Eviction over a whole sequence, which is locked and open.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cache/state.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// By `scores`, or by the policy's if it is null.
void evict_fraction(SequenceState& sequence, double keep, const Scores* scores,
                    std::optional<Share> share);

/// Evicts down to the budget, if all layers have one length and hold too much.
void enforce_budget(Transaction& transaction, SequenceState& sequence);

/// The positions in ascending order, once each. Refuses any that cannot all be protected.
std::vector<std::int64_t> checked_protected(const CacheState& cache,
                                            std::span<const std::int64_t> positions);

}  // namespace tightkv::detail
