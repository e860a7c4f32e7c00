// Cutting a sequence into parts, and joining parts into a sequence. Each part holds exactly its
// own tokens, so parts from different sequences fit together. No token is quantized twice.
#pragma once

#include <map>
#include <memory>

#include "storage/contents.h"
#include "storage/prefix/plan.h"

namespace tightkv::detail {

using LoadedParts = std::map<Part, std::shared_ptr<const OwnedContents>>;

/// One of the parts on offer, or the whole. It borrows every page that it can.
PendingContents cut_part(const SequenceState& sequence, const Part& part, bool with_scores = true);

/// Whether contents that are safe to use are also what `cut_part` makes of this part.
bool holds_part(const CacheState& cache, const Contents& contents, const Part& part);

/// Replaces those of `parts` that are loaded with ones whose pages have left memory.
void file_parts(const std::shared_ptr<CacheState>& cache, std::span<const Part> parts,
                LoadedParts& loaded);

/// `loaded` has all of the plan's parts.
Contents join_parts(const CacheState& cache, const HitPlan& plan, const LoadedParts& loaded);

/// Gives the sequence that was joined of them the scores that they carry, if there is room.
void join_scores(SequenceState& sequence, const HitPlan& plan, const LoadedParts& loaded);

}  // namespace tightkv::detail
