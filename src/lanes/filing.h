// Pages that leave memory. The entry of a `filed` page points to a stub: a tiny block that knows
// the page's place in the pool's file. Such an entry is shared, cut and moved like any other, but
// its bytes must be fetched before they are read. Whatever fetches them throws if they are damaged.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// Null if no layer files its pages.
std::unique_ptr<PageFile> page_file_for(std::span<const LayerConfig> layers,
                                        const std::string& folder);

/// The same entries, with the bytes of the filed ones in `scratch`.
std::span<const Page> fetched(const Pool& pool, const LaneFormat& format,
                              std::span<const Page> pages, Scratch& scratch);

/// Brings the filed pages in a range back into memory. It starts with the first entry of a block,
/// from which on the lane is under edit.
void bring_back(const LayerRef& ref, Lane& lane, const PageRange& range);

/// Puts the lane's last block under edit and brings it back, if it is filed.
void bring_back_tail(Transaction& transaction, const LayerRef& ref, Lane& lane);

/// Leaves in memory the pages of each lane's working set, its newest ones, and those that edits
/// have cut or packed. The rest are filed, as far as the disk has room. `transaction` is null for
/// lanes that belong to no sequence yet.
void file_cold_pages(Transaction* transaction, const LayerRef& ref);

/// Files what it can of a lane that belongs to no sequence yet, however short or new.
void file_all_pages(Runtime& runtime, const LayerConfig& config, Lane& lane);

}  // namespace tightkv::detail
