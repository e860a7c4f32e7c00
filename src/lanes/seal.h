#pragma once

#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// Compresses the pages that have become older than `recent`.
void seal_old_pages(Transaction& transaction, const LayerRef& ref);

/// Replaces an open page of a lane, however young or empty, with a sealed one.
void seal_page(const LayerRef& ref, Page& page, const float* key_feedback);

/// Fills a page that has one anchor with the tokens of an open one, which may be of another dtype.
void encode_page(const Kernels& kernels, const LaneFormat& format, const PageView& open,
                 const PageView& sealed, const float* key_feedback, bool anchors_given);

}  // namespace tightkv::detail
