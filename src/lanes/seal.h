#pragma once

#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// The open pages that have become older than `recent`. A short one waits for the next if the two
/// will be sealed as one.
PageRange pages_due(const LayerRef& ref, const Lane& lane);

/// Whether at most one page is `due`, whose sealing changes no other.
bool seals_alone(const LayerConfig& config, const Lane& lane, const PageRange& due);

/// Compresses the pages that are due.
void seal_old_pages(Transaction& transaction, const LayerRef& ref);

/// The same for old open pages anywhere in a lane, as splicing leaves them.
void seal_stragglers(Transaction& transaction, const LayerRef& ref);

/// Puts a lane's `due` pages under edit.
void prepare_to_seal(Transaction& transaction, Lane& lane, const PageRange& due);

/// The sealed form of the first page that is due in a lane. The lane's pages stay as they are.
NewPage seal_aside(const LayerRef& ref, Lane& lane, const Page& due);

/// Replaces an open page, however young or empty, with a sealed one such as `origin` would make.
void seal_page_like(const LayerRef& ref, const Lane& origin, Page& page);

/// Fills a page that has one anchor, and already any balance, with the tokens of an open one, which
/// may be of another dtype.
void encode_page(const Kernels& kernels, const LaneFormat& format, const PageView& open,
                 const PageView& sealed, const float* key_feedback, bool anchors_given);

}  // namespace tightkv::detail
