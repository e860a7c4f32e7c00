// Fills pages that edits have left short. Tokens move as they are stored, with their anchors, so
// nothing is rounded again.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// Whether the tokens of two entries can be in one block, if it has room for them and their
/// anchors.
bool may_share_a_block(const LayerConfig& config, const Page& a, const Page& b);

/// Copies the tokens of some entries, which fit in one block, to a new one. Adds their new entries
/// to `merged`: one for each run of the same turn.
Pool::NewBlock merge_entries(const LayerRef& ref, std::span<const Page> entries,
                             std::vector<Page>& merged);

/// Packs the short pages of a lane, among those in `range` and beside them, wherever that frees
/// memory. Nothing else in the transaction may edit the lane.
void repack(Transaction& transaction, const LayerRef& ref, Lane& lane, const PageRange& range);

}  // namespace tightkv::detail
