// The kernels, for a lane's pages as they are. Filed ones are fetched first.
//
// Edits leave pages in pieces. A kernel pays for a whole page with every entry, and prepares its
// queries again for every turn. So the entries of one block are first gathered in a copy, which it
// reads once.
#pragma once

#include <span>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Kernels::attend, for pages of any precision and in any number of pieces. The last of a block's
/// entries may get the page weight of them all.
void attend_pages(const Runtime& runtime, const LaneFormat& format, std::span<const Page> pages,
                  QueryRows queries, const SoftmaxState& state);

/// Kernels::weigh.
void weigh_pages(const LayerRef& ref, std::span<const Page> pages, const QueryRows& queries,
                 Reduction reduction, float* weights);

}  // namespace tightkv::detail
