// Dropping and moving tokens. Only the entries of pages change: no token is copied or encoded.
// Summaries that may stand for a dropped token go with it.
#pragma once

#include <cstdint>

#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// A window keeps this many tokens more than it needs, so that so many can always be rolled back.
inline constexpr std::int64_t kRollbackReach = 64;

/// Frees the pages that have left the window.
void slide_window(Transaction& transaction, const LayerRef& ref);

/// Whether the window still holds all that the query at `position` sees.
bool window_intact(const LayerRef& ref, std::int64_t position);

/// Drops the tokens from `length` on.
void cut_tail(Transaction& transaction, const LayerRef& ref, std::int64_t length);

/// Drops the tokens of `range`, which is not empty and lies within the layer.
void cut_range(Transaction& transaction, const LayerRef& ref, const PositionRange& range);

/// Moves the tokens after a range just cut down to its start, and shortens the layer.
void close_gap(Transaction& transaction, const LayerRef& ref, const PositionRange& gap);

}  // namespace tightkv::detail
