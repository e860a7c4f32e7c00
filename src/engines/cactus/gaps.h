// Cactus's window counts rows, and the core's counts positions. They agree as long as rows are
// numbered without gaps. Keys arrive rotated, so a new number does not change what a row means.
#pragma once

#include <cstdint>
#include <span>

#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// Frees every row of a layer but those with these numbers, which ascend.
void keep_rows(Transaction& transaction, const LayerRef& ref,
               std::span<const std::int64_t> numbers);

/// Renumbers the rows after the sinks. No other sequence may share the layer's pages.
void close_gaps(const LayerRef& ref) noexcept;

}  // namespace tightkv::detail
