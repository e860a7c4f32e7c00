// Takes the queries of tokens that are rolled back out of a policy's running totals.
//
// A lane logs how its recent calls have changed the tally of older tokens. For a last call that may
// be a draft, it also keeps the queries and the policy's memory from before, so that the tokens
// which stay can be scored again by themselves.
#pragma once

#include <cstdint>

#include "eviction/policy.h"

namespace tightkv::detail {

/// Call before the policy sees the queries. The lanes must be under edit, here and below.
void note_call(const LayerRef& ref, const Queries& queries);

/// Call before `tally` replaces the lane's. The call began at the length `start`, and may have
/// changed the entries with these `indices`.
void note_tally_changes(const LayerRef& ref, Lane& lane, std::int64_t start,
                        const PositionRange& indices, const float* tally);

/// The layer has lost its newest tokens.
void take_back_queries(const LayerRef& ref, const Scorer& scorer);

/// Whether a loaded lane's attachments are safe for the calls above.
bool valid_undo(const LayerConfig& config, const Lane& lane, const Scorer& scorer);

}  // namespace tightkv::detail
