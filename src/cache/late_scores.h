// For an engine that can read its tokens again, and so need not pay for scores until it evicts.
#pragma once

#include <cstdint>

#include "tightkv/cache.h"

namespace tightkv::detail {

/// Whether the default policy follows the sequence's queries. A named policy always does.
/// An engine that asks for that means to evict, so it gets summaries too.
bool is_scored(const Sequence& sequence);
void set_scored(Sequence& sequence, bool scored);

/// The shortest prefix with all the tokens that the policy's tally lacks the queries of.
std::int64_t unscored_length(const Sequence& sequence);

/// Gives them the scores of `reading`, which holds such a prefix whole, under the same policy.
void adopt_scores(Sequence& sequence, const Sequence& reading);

}  // namespace tightkv::detail
