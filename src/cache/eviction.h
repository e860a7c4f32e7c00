// The one place that chooses tokens and frees the rest. The sequence is locked and open.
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

/// Keeps only `positions`, in any order, in one head. Refuses one that is not held.
void retain_positions(SequenceState& sequence, int layer, int head,
                      std::span<const std::int64_t> positions);

/// The positions in ascending order, once each. Refuses any that cannot all be protected.
std::vector<std::int64_t> checked_protected(const CacheState& cache,
                                            std::span<const std::int64_t> positions);

}  // namespace tightkv::detail
