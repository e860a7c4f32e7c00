// Attention that leaves unread the value codes of pages that get next to no weight.
#pragma once

#include <span>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Adds the pages in `own`, of all the `pages` that the queries see, to a `state` that is empty.
void attend_skipping(const Runtime& runtime, const LaneFormat& format, std::span<const Page> pages,
                     const PageRange& own, QueryRows queries, const SoftmaxState& state);

}  // namespace tightkv::detail
