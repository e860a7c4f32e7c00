// Dropping tokens at either end of a layer. No data moves.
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

}  // namespace tightkv::detail
